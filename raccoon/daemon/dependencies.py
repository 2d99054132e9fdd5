"""Jobs that wait for other jobs. Belongs to the wiki thread.

A verdict follows from committed state alone, so one that a crash cut short is reached again at the next start.
"""

import dataclasses
import fnmatch
import functools
from collections.abc import Iterable, Iterator, Sequence

from raccoon.daemon.core import Core
from raccoon.daemon.ledger import Update
from raccoon.model import transitions
from raccoon.model.errors import RaccoonError
from raccoon.model.job import NO_TASK, Job, Owner, format_id, parse_id
from raccoon.model.reason import NO_REASON, Code, Reason
from raccoon.model.request import Dependency, JobRequest
from raccoon.model.states import FINAL, WAITING, State
from raccoon.store import jobs as stored_jobs
from raccoon.store import submissions

MAX_DEPENDENCIES = 10_000
# These systems let a script name the jobs that it waits for.
_DIALECTS_WITH_NAMES = ("sge", "lsf")

_Name = tuple[int, str]  # a uid and a job name


@dataclasses.dataclass(frozen=True)
class _Waiter:
    """The tasks of an array wait as one."""

    number: int
    name: _Name
    dependencies: tuple[Dependency, ...] = dataclasses.field(hash=False)

    @functools.cached_property
    def by_number(self) -> dict[int, list[tuple[str, str]]]:
        """Each kind and id that it waits for."""
        found: dict[int, list[tuple[str, str]]] = {}
        for kind, ids in self.dependencies:
            for job_id in ids:
                found.setdefault(parse_id(job_id)[0], []).append((kind, job_id))
        return found

    @property
    def is_singleton(self) -> bool:
        return any(kind == "singleton" for kind, _ in self.dependencies)

    def watched(self) -> list[int | _Name]:
        return [*self.by_number, *([self.name] if self.is_singleton else [])]


class _NeverMet(Exception):
    pass


def _name_of(job: Job) -> _Name:
    return job.owner.uid, job.request.name


def _waiter_of(job: Job | None) -> _Waiter | None:
    if job is None or not job.awaits_dependencies or job.state not in WAITING:
        return None
    return _Waiter(job.number, _name_of(job), job.request.dependencies)


class Dependencies:
    def __init__(self, core: Core) -> None:
        self._core, self._ledger = core, core.ledger
        self._ids: dict[_Waiter, set[str]] = {}
        self._watchers: dict[int | _Name, set[_Waiter]] = {}
        self._live_numbers: dict[_Name, dict[int, int]] = {}  # with how many tasks each has left
        # The job numbers that still keep each waiting; and those of which there is news.
        self._open: dict[_Waiter, set[int]] = {}
        self._due: dict[_Waiter, set[int]] = {}
        self._on_commit([Update(None, job, "") for job in core.ledger.jobs.values()])
        core.ledger.after_commit.append(self._on_commit)

    def resolve(self, owner: Owner, request: JobRequest, altered: Sequence[Job] = ()) -> tuple[Dependency, ...]:
        """The request's dependencies with every job as a known id. Refuses a cycle through the `altered` jobs."""
        if sum(len(ids) for _, ids in request.dependencies) > MAX_DEPENDENCIES:
            raise RaccoonError(f"a job may depend on at most {MAX_DEPENDENCIES:,} others; an array counts as one")
        resolved = []
        for kind, words in request.dependencies:
            if bool(words) == (kind == "singleton"):
                raise RaccoonError("singleton takes no job ids, and every other dependency needs one, as in afterok:12")
            ids = tuple(dict.fromkeys(i for word in words for i in self._ids_for(word, kind, owner, request.dialect)))
            if ids or not words:
                resolved.append(Dependency(kind, ids))
        if altered:
            self._refuse_cycle(_Waiter(altered[0].number, (owner.uid, request.name), tuple(resolved)), altered)
        return tuple(resolved)

    def _ids_for(self, word: str, kind: str, owner: Owner, dialect: str) -> list[str]:
        if dialect not in _DIALECTS_WITH_NAMES or word.replace("_", "").isdigit():
            try:
                self._ledger.first(word)
            except RaccoonError as error:
                raise RaccoonError(f"cannot depend on {word}: {error}", error.code) from None
            return [format_id(*parse_id(word))]
        names = [name for name in self._live_numbers if name[0] == owner.uid and fnmatch.fnmatchcase(name[1], word)]
        numbers = sorted(number for name in names for number in self._live_numbers[name])
        # Grid Engine lets a job go if nothing by that name is left; success has to be shown.
        if not numbers and kind != "afterany":
            numbers = submissions.latest_named(self._ledger.db, owner.uid, word)
            if not numbers:
                raise RaccoonError(f"cannot depend on {word!r}: you have no recent job of that name")
        return [str(number) for number in numbers]

    def _refuse_cycle(self, start: _Waiter, altered: Sequence[Job]) -> None:
        own = {job.id for job in altered}
        seen, trail = {start}, [(start, [altered[0].id if len(altered) == 1 else str(start.number)])]
        for waiter, path in trail:
            for job_id in self._awaited(waiter):
                for job in self._live(job_id):
                    if job.id in own:
                        raise RaccoonError(f"that would make a cycle: {' waits for '.join([*path, job_id])}")
                    if (further := _waiter_of(job)) and further not in seen:
                        seen.add(further)
                        trail.append((further, [*path[-20:], job_id]))

    def _awaited(self, waiter: _Waiter) -> Iterator[str]:
        for kind, ids in waiter.dependencies:
            yield from map(str, self._earlier_namesakes(waiter)) if kind == "singleton" else ids

    def _earlier_namesakes(self, waiter: _Waiter) -> Iterator[int]:
        return (number for number in self._live_numbers.get(waiter.name, ()) if number < waiter.number)

    def _live(self, job_id: str) -> Iterable[Job]:
        number, task = parse_id(job_id)
        if job := self._ledger.jobs.get(job_id):
            return [job]
        return self._ledger.live_tasks(number).values() if task == NO_TASK else []

    def _on_commit(self, updates: Sequence[Update]) -> None:
        was_idle = not self._due
        for before, after, _ in updates:
            self._count_name(before, after)
            old, new = _waiter_of(before), _waiter_of(after)
            if old != new:
                self._move(after.id, old, new)
            if before is not None and self._watchers:
                for waiter in self._watchers.get(after.number, ()):
                    self._due.setdefault(waiter, set()).add(after.number)
                if after.state in FINAL or before.request.name != after.request.name:
                    for waiter in self._watchers.get(_name_of(before), ()):
                        self._due.setdefault(waiter, set())
        if self._due and was_idle:
            self._core.wiki.post(self._judge)

    def _count_name(self, before: Job | None, after: Job) -> None:
        if after.state not in FINAL:
            numbers = self._live_numbers.setdefault(_name_of(after), {})
            numbers[after.number] = numbers.get(after.number, 0) + 1
        if before is not None and before.state not in FINAL:
            numbers = self._live_numbers[_name_of(before)]
            numbers[before.number] -= 1
            if not numbers[before.number]:
                del numbers[before.number]
            if not numbers:
                del self._live_numbers[_name_of(before)]

    def _move(self, job_id: str, old: _Waiter | None, new: _Waiter | None) -> None:
        if old is not None:
            self._ids[old].remove(job_id)
            if not self._ids[old]:
                del self._ids[old], self._open[old]
                for key in old.watched():
                    self._watchers[key].remove(old)
                    if not self._watchers[key]:
                        del self._watchers[key]
        if new is not None:
            if new not in self._ids:
                self._ids[new] = set()
                self._open[new] = set()
                self._due[new] = set(new.by_number)
                for key in new.watched():
                    self._watchers.setdefault(key, set()).add(new)
            self._ids[new].add(job_id)

    def _judge(self) -> None:
        due, self._due = self._due, {}
        verdicts: dict[_Waiter, Reason] = {}
        for waiter in sorted(due.keys() & self._ids.keys(), key=lambda waiter: waiter.number):
            try:
                if self._all_met(waiter, due[waiter]):
                    verdicts[waiter] = NO_REASON
            except _NeverMet as cause:
                verdicts[waiter] = Reason(Code.DEPENDENCY_FAILED, f"its dependency can no longer be met: {cause}")
        if not verdicts:
            return
        try:
            with self._ledger.change() as change:
                for waiter, failure in verdicts.items():
                    for job in sorted((self._ledger.jobs[i] for i in self._ids[waiter]), key=lambda job: job.task):
                        if failure:
                            change.put(transitions.stop(job, State.CANCELLED, failure, change.now))
                        else:
                            change.put(job._replace(awaits_dependencies=False), "eligible", "its dependencies are met")
        except RaccoonError:
            self._due = due
            raise

    def _all_met(self, waiter: _Waiter, news: set[int]) -> bool:
        still_open = self._open[waiter]
        for number in news:
            # A list, so that one that can never be met is seen even behind one that is still open.
            met = [self._is_met(kind, job_id) for kind, job_id in waiter.by_number[number]]
            if all(met):
                still_open.discard(number)
            else:
                still_open.add(number)
        return not still_open and not (waiter.is_singleton and any(self._earlier_namesakes(waiter)))

    def _is_met(self, kind: str, job_id: str) -> bool:
        live = self._live(job_id)
        if kind == "after":
            return not any(job.state in WAITING for job in live)
        if kind == "afterany" or (live and (kind == "afternotok" or job_id in self._ledger.jobs)):
            return not live
        # A job that has left the history was judged when it ended.
        failed = stored_jobs.first_unsuccessful(self._ledger.db, *parse_id(job_id))
        if kind == "afterok" and failed:
            raise _NeverMet(f"afterok needs job {failed.id} to complete, but it ended as {failed.state}")
        if kind == "afternotok" and not failed and stored_jobs.exists(self._ledger.db, *parse_id(job_id)):
            raise _NeverMet(f"afternotok needs job {job_id} to fail, but it completed")
        return not live
