"""The `wait` method: a long poll that the wiki thread answers the moment that a watched job changes."""

from collections.abc import Sequence
from concurrent.futures import Future
from typing import Annotated, Literal

from pydantic import Field

from raccoon.daemon.api.batch import JobIds
from raccoon.daemon.core import Core
from raccoon.daemon.ledger import Update
from raccoon.daemon.methods import Caller
from raccoon.model.errors import RaccoonError
from raccoon.model.job import NO_TASK, format_id, parse_id
from raccoon.model.states import WAITING

MAX_WAIT_SECONDS = 60
Milestone = Literal["end", "start"]


class _Waiter:
    def __init__(self, ids: Sequence[str], until: Milestone, known: int) -> None:
        keys = set(map(parse_id, ids))
        self.ids = {format_id(n, task): n for n, task in keys if task == NO_TASK or (n, NO_TASK) not in keys}
        self.until, self.known = until, known
        self.answer: Future[int] = Future()


class Waits:
    def __init__(self, core: Core) -> None:
        self._core = core
        self._by_number: dict[int, set[_Waiter]] = {}
        core.ledger.after_commit.append(self._on_commit)

    def wait(
        self,
        caller: Caller,
        ids: JobIds,
        known: int = -1,
        seconds: Annotated[float, Field(ge=0, le=MAX_WAIT_SECONDS)] = MAX_WAIT_SECONDS,
        until: Milestone = "end",
    ) -> Future[int]:
        """How many of the jobs have yet to end, or to start, as soon as that differs from `known`."""
        waiter = _Waiter(ids, until, known)
        self._core.wiki.post(self._add, waiter, seconds)
        return waiter.answer

    def _add(self, waiter: _Waiter, seconds: float) -> None:
        try:
            # While some job is unfinished, an unknown one can wait to be named until the last answer.
            for job_id in waiter.ids if waiter.known < 0 or not self._remaining(waiter) else ():
                self._core.ledger.first(job_id)
        except RaccoonError as error:
            waiter.answer.set_exception(error)
            return
        if (remaining := self._remaining(waiter)) != waiter.known or not remaining:
            waiter.answer.set_result(remaining)
            return
        for number in waiter.ids.values():
            self._by_number.setdefault(number, set()).add(waiter)
        timer = self._core.wiki.later(seconds, self._answer, waiter, remaining)
        waiter.answer.add_done_callback(lambda _: timer.cancel())

    def _remaining(self, waiter: _Waiter) -> int:
        ledger = self._core.ledger
        index = ledger.jobs if waiter.until == "end" else ledger.waiting
        count = len(waiter.ids.keys() & index.keys())
        for job_id, number in waiter.ids.items():
            if "_" not in job_id and (tasks := ledger.live_tasks(number)):
                count += len(tasks) if waiter.until == "end" else sum(job.state in WAITING for job in tasks.values())
        return count

    def _on_commit(self, updates: Sequence[Update]) -> None:
        if not self._by_number:
            return
        numbers = {update.after.number for update in updates}
        for waiter in {waiter for number in numbers for waiter in self._by_number.get(number, ())}:
            if (remaining := self._remaining(waiter)) != waiter.known:
                self._answer(waiter, remaining)

    def _answer(self, waiter: _Waiter, remaining: int) -> None:
        for number in set(waiter.ids.values()):
            self._by_number[number].remove(waiter)
            if not self._by_number[number]:
                del self._by_number[number]
        waiter.answer.set_result(remaining)


def install(core: Core) -> None:
    core.methods.add("wait", Waits(core).wait, waits=True, brief=True)
