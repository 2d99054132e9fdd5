"""Going on with a future's result on another thread."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import TypeVar

from raccoon.daemon.worker import Worker

T = TypeVar("T")
R = TypeVar("R")


def then(source: Future[T], worker: Worker, function: Callable[[T], R], early: Future[R] | None = None) -> Future[R]:
    """The future of `function(result)`, run on `worker`. An exception from either step passes through.

    Given `early`, that is the future, and the function may settle it before it returns.
    """
    target: Future[R] = Future() if early is None else early

    def finish() -> None:
        try:
            result = function(source.result())
        except Exception as error:
            target.set_exception(error)
        else:
            if not target.done():
                target.set_result(result)

    source.add_done_callback(lambda _: worker.post(finish))
    return target


def gather(sources: Sequence[Future[T]]) -> Future[list[T]]:
    """The future of all their results, or of the first exception among them."""
    target: Future[list[T]] = Future()

    def follow(position: int) -> None:
        if position < len(sources):
            sources[position].add_done_callback(lambda _: follow(position + 1))
            return
        try:
            target.set_result([source.result() for source in sources])
        except Exception as error:
            target.set_exception(error)

    follow(0)
    return target
