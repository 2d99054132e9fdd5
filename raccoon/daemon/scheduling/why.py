"""Telling users why their jobs wait: in a few words for listings, and in full through the `why` method."""

import time
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from typing import Any

from raccoon.daemon.api.fields import JobId
from raccoon.daemon.core import Core
from raccoon.daemon.methods import Caller
from raccoon.daemon.scheduling.gate import Gate
from raccoon.daemon.scheduling.passes import FOR_MAUI
from raccoon.model.job import Job
from raccoon.model.reason import NO_REASON, Code, Reason
from raccoon.model.states import FINAL, State
from raccoon.sched import forecast
from raccoon.sched.explain import Explanation, explain, for_begin_time
from raccoon.sched.planner import FOR_TURN
from raccoon.sched.wording import listed

_MAUI_SILENT_SECONDS = 120
_FOR_SILENT_MAUI = Reason(
    Code.MAUI_DOWN, "waits for Maui, which is not polling Raccoon; an administrator should check that it is running"
)


def _for_maui(gate: Gate) -> Reason:
    if gate.polled_at is not None and time.monotonic() - gate.polled_at < _MAUI_SILENT_SECONDS:
        return FOR_MAUI
    return _FOR_SILENT_MAUI


class WaitingReasons(Mapping[str, Reason]):
    """Worked out when asked for, so that it costs a pass nothing. Any thread may read it: each step is one look-up."""

    def __init__(self, core: Core, gate: Gate) -> None:
        self._waiting, self._gate = core.ledger.waiting, gate

    def __getitem__(self, job_id: str) -> Reason:
        job = self._waiting[job_id]
        if job.state is State.HELD:
            return job.reason
        if job.awaits_dependencies:
            return _for_dependencies(job)
        if job.request.begin_at > (now := time.time()):
            return for_begin_time(job, now)
        reason = self._gate.reason(job_id)
        if reason is NO_REASON:
            return FOR_TURN
        return _for_maui(self._gate) if reason.code is Code.MAUI else reason

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._waiting))

    def __len__(self) -> int:
        return len(self._waiting)


def _for_dependencies(job: Job) -> Reason:
    conditions = [":".join((kind, *jobs[:5])) for kind, jobs in job.request.dependencies]
    return Reason(Code.DEPENDENCY, f"waits for other jobs ({listed(conditions)})")


def _state_in_words(job: Job) -> str:
    """What completes "job 12 ..." for a job that is not queued."""
    if job.state is State.HELD and job.reason.code is Code.HELD and job.reason.by:
        return f"is {job.reason.text}"
    if job.state is State.HELD and not job.reason:
        return "is held; `cmalter --release` lets it go"
    if job.state in FINAL:
        state = f"has ended as {job.state}"
    else:
        state = "is in cleanup" if job.state is State.CLEANUP else f"is {job.state}"
    return f"{state}: {job.shown_reason.text}" if job.reason else state


def _explain(core: Core, gate: Gate, job: Job) -> Explanation:
    if job.state is not State.QUEUED:
        return Explanation(Reason(job.reason.code, _state_in_words(job)))
    if job.awaits_dependencies:
        return Explanation(_for_dependencies(job))
    now, otherwise = time.time(), FOR_TURN if core.settings.scheduler == "builtin" else _for_maui(gate)
    explanation = explain(gate.scheduler.snapshot(now, forecast.DEPTH), job, now, otherwise)
    # When Maui will act on a job that could start is not known here.
    return Explanation(otherwise) if explanation.reason.code in (Code.MAUI, Code.MAUI_DOWN) else explanation


def install(core: Core, gate: Gate) -> None:
    def answer(job_id: str) -> dict[str, Any]:
        job = core.ledger.first(job_id)
        if job.id != job_id and (tasks := core.ledger.live_tasks(job.number).values()):
            job = next((task for task in tasks if task.id in core.ledger.waiting), next(iter(tasks)))
        reason, expected_at, nodes = _explain(core, gate, job)
        return {
            "id": job.id,
            "state": job.state.value,
            "why": reason.text,
            "reason_code": reason.code.value or None,
            "expected_at": expected_at,
            "nodes": nodes,
        }

    def why(caller: Caller, job_id: JobId) -> Future[dict[str, Any]]:
        """For an array, the answer is about its first waiting task."""
        return core.wiki.call(answer, job_id)

    core.waiting_reasons = WaitingReasons(core, gate)
    core.methods.add("why", why)
