"""Reading jobs page by page, and waiting for them. Internal."""

import json
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from raccoon.client.connection import Connection


_POLL_SECONDS = 50


def each_job(connection: "Connection", query: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    after = None
    while True:
        page = json.loads(connection.call("status_json", {**query, "after": after}))
        yield from page["jobs"]
        if (after := page["next"]) is None:
            return


def wait_for(
    connection: "Connection",
    ids: Sequence[str],
    until: str = "end",
    timeout: float | None = None,
    on_progress: Callable[[int], None] | None = None,
) -> None:
    """`on_progress` is told how many jobs remain, each time that changes."""
    deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
    remaining = -1
    while True:
        seconds = max(0.0, min(_POLL_SECONDS, deadline - time.monotonic()))
        remaining = connection.call("wait", ids, remaining, seconds, until)
        if on_progress is not None:
            on_progress(remaining)
        if remaining == 0:
            return
        if time.monotonic() >= deadline:
            raise TimeoutError(f"{remaining} of the jobs did not {until} within {timeout} s")
