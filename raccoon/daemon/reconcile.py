"""Making the world match the committed state of each active job. Belongs to the wiki thread.

Every spawn and signal follows from here. The step is safe to repeat, and start-up runs it for every active job.
An attempt's folder tells its fate: `exit` means finished; a held lock means alive; otherwise a shepherd is spawned,
which runs the program if it can claim the attempt, and else ends what its dead predecessor left.
"""

import functools
import logging
import socket
import time
from collections.abc import Callable, Sequence
from typing import BinaryIO

from raccoon.daemon import clock
from raccoon.daemon.core import Core
from raccoon.daemon.ledger import Change, Update
from raccoon.daemon.nodes.job_spec import build_spec, job_tag
from raccoon.daemon.nodes.leases import Leases
from raccoon.daemon.shepherd_link import ShepherdLink
from raccoon.launch.launcher import Launcher
from raccoon.launch.spool import Attempt, write_spec
from raccoon.model import transitions
from raccoon.model.errors import Fault, RaccoonError
from raccoon.model.job import Job, Usage
from raccoon.model.reason import NO_REASON, Code, Reason
from raccoon.model.states import ACTIVE, State
from raccoon.shepherd.records import Exit, Orders

_FIRST_RETRY_SECONDS = 0.01
_LONGEST_RETRY_SECONDS = 2.0
log = logging.getLogger(__name__)


class Reconciler:
    def __init__(self, core: Core) -> None:
        self._core, self._ledger = core, core.ledger
        self._launcher = Launcher(core.instance.logs / "shepherd.log")
        self._leases = Leases(core, on_progress=self._soon)
        self._links: dict[str, ShepherdLink] = {}  # by attempt folder
        self._setbacks: dict[str, int] = {}
        self._due: set[str] = set()
        self._news: list[tuple[Job, Callable[[Change, Job], None]]] = []
        core.spool.remove_all_but(core.ledger.active.values())
        core.ledger.after_commit.append(self._on_commit)
        clock.on_step(core.wiki, self._on_clock_step)
        for job_id in core.ledger.active:
            self._soon(job_id)

    def _on_commit(self, updates: Sequence[Update]) -> None:
        for before, after, _ in updates:
            if after.state in ACTIVE:
                self._soon(after.id)
            elif before is not None and before.state in ACTIVE:
                self._setbacks.pop(before.id, None)
                self._core.spool.attempt(before).remove()

    def _soon(self, job_id: str) -> None:
        if job_id not in self._due:
            self._due.add(job_id)
            self._core.wiki.post(self._reconcile, job_id)

    def _again_later(self, job_id: str, cause: str) -> None:
        count = self._setbacks[job_id] = self._setbacks.get(job_id, 0) + 1
        if count % 30 == 2:
            log.warning("job %s: cannot start or reach its shepherd, and will keep trying: %s", job_id, cause)
        delay = min(_FIRST_RETRY_SECONDS * 2 ** min(count - 1, 20), _LONGEST_RETRY_SECONDS)
        self._core.wiki.later(delay, self._soon, job_id)

    def _reconcile(self, job_id: str) -> None:
        self._due.discard(job_id)
        job = self._ledger.active.get(job_id)
        if job is None:
            return
        if job.state is State.CLEANUP:
            if (on_nodes := self._leases.release(job)) is not None:
                self._record(job, functools.partial(_finish, on_nodes))
            return
        attempt = self._core.spool.attempt(job)
        try:
            if attempt.folder not in self._links:
                self._find_shepherd(job, attempt)
        except OSError as error:
            self._again_later(job_id, str(error))
        if link := self._links.get(attempt.folder):
            link.order(Orders(job.outcome is not None, job.state is State.SUSPENDED, job.request.wall_seconds))
            self._leases.direct(job)

    def _record(self, job: Job, apply: Callable[[Change, Job], None]) -> None:
        """News of many jobs shares one commit, which is most of the cost of a short job."""
        if not self._news:
            self._core.wiki.post(self._commit_news)
        self._news.append((job, apply))

    def _commit_news(self) -> None:
        news, self._news = self._news, []
        try:
            with self._ledger.change() as change:
                for told, apply in news:
                    job = change.current(told)
                    if told.id in self._ledger.active and job.state in ACTIVE and job.attempt == told.attempt:
                        apply(change, job)
        except RaccoonError as error:
            if error.code is Fault.STORAGE:
                self._news = news  # the worker runs this again until the disk takes it
            raise

    def _find_shepherd(self, job: Job, attempt: Attempt) -> None:
        if (
            job.state is State.STARTING
            and job.outcome is None
            and not attempt.exists()
            and not self._leases.prepare(job)
        ):
            return
        if self._collect(job, attempt.result()):
            return
        with attempt.lock() as lock:
            if lock is None:
                self._link(job, attempt, attempt.connect())
            # Looked at again, because the shepherd may have finished since.
            elif not self._collect(job, attempt.result()):
                self._spawn(job, attempt, lock)

    def _spawn(self, job: Job, attempt: Attempt, lock: BinaryIO) -> None:
        if not attempt.is_claimed():
            if job.state is not State.STARTING:
                # Its folder was removed under it. It has run, so it must not run again.
                attempt.mark_claimed(job_tag(job, attempt))
            elif job.outcome is not None:
                self._ledger.put(transitions.end(job, None, NO_REASON, time.time(), usage=Usage()))
                return
            elif self._leases.prepare(job):
                write_spec(lock, build_spec(self._core, job, attempt))
            else:
                return
        self._link(job, attempt, self._launcher.spawn(attempt, lock))

    def _link(self, job: Job, attempt: Attempt, connection: socket.socket) -> None:
        self._links[attempt.folder] = ShepherdLink(
            self._core,
            connection,
            on_started=functools.partial(self._on_started, job.id, job.attempt),
            on_closed=functools.partial(self._on_closed, job.id, attempt),
        )

    def _on_started(self, job_id: str, attempt_number: int, started_at: float) -> None:
        job = self._ledger.active.get(job_id)
        if job is None or job.attempt != attempt_number:
            return
        if job.state is State.STARTING or abs(started_at - (job.started_at or 0)) > clock.STEP_SECONDS:
            self._record(job, functools.partial(_begin, started_at))

    def _on_clock_step(self) -> None:
        """Limits are on the monotonic clock, but plans, listings and Maui go by start times."""
        for link in self._links.values():
            link.repeat_orders()
        self._core.rules.changed()

    def _on_closed(self, job_id: str, attempt: Attempt) -> None:
        del self._links[attempt.folder]
        if attempt.has_result():
            self._soon(job_id)
        else:
            self._again_later(job_id, "it ended without a result; see logs/shepherd.log")

    def _collect(self, job: Job, result: Exit | None) -> bool:
        if result is not None:
            self._record(job, functools.partial(_end, result))
        return result is not None


def _begin(started_at: float, change: Change, job: Job) -> None:
    if job.state is State.STARTING:
        change.put(transitions.begin(job, started_at))
    elif job.state is not State.CLEANUP and abs(started_at - (job.started_at or 0)) > clock.STEP_SECONDS:
        change.put(transitions.retime(job, started_at), "clock set")


def _reason(result: Exit) -> Reason:
    if not result.reason:
        return NO_REASON
    codes = {"timeout": Code.TIME_LIMIT, "lost": Code.SHEPHERD_LOST, "cancelled": Code.TERMINAL_CLOSED}
    failure = Code.START_FAILED if result.started_at is None else Code.SIGNAL if result.signal else Code.EXIT_STATUS
    return Reason(codes.get(result.outcome or "", failure), result.reason)


def _end(result: Exit, change: Change, job: Job) -> None:
    if job.state is State.CLEANUP:
        return
    if result.started_at is not None:
        _begin(result.started_at, change, job)
    usage = None
    if result.wall_seconds is not None:
        usage = Usage(result.cpu_seconds, result.peak_memory_bytes, result.wall_seconds)
    outcome = None if result.outcome is None else State(result.outcome)
    job = change.current(job)
    change.put(transitions.end(job, outcome, _reason(result), result.ended_at, result.exit_code, result.signal, usage))


def _finish(on_nodes: Usage, change: Change, job: Job) -> None:
    if job.state is State.CLEANUP:
        change.put(transitions.finish(job, on_nodes))


def install(core: Core) -> None:
    Reconciler(core)
