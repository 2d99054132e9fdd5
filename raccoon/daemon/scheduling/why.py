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
from raccoon.model.states import FINAL, State
from raccoon.sched import forecast
from raccoon.sched.explain import Explanation, explain
from raccoon.sched.planner import FOR_TURN
from raccoon.sched.wording import clock, listed

_MAUI_SILENT_SECONDS = 120


def _for_maui(gate: Gate) -> str:
    if gate.polled_at is not None and time.monotonic() - gate.polled_at < _MAUI_SILENT_SECONDS:
        return FOR_MAUI
    return "waits for Maui, which is not polling Raccoon; an administrator should check that it is running"


class WaitingReasons(Mapping[str, str]):
    """Worked out when asked for, so that it costs a pass nothing. Any thread may read it: each step is one look-up."""

    def __init__(self, core: Core, gate: Gate) -> None:
        self._waiting, self._gate = core.ledger.waiting, gate

    def __getitem__(self, job_id: str) -> str:
        job = self._waiting[job_id]
        if job.state is State.HELD or job.awaits_dependencies:
            return _own_cause(job)
        if job.request.begin_at > (now := time.time()):
            return f"waits for its start time, {clock(job.request.begin_at, now)}"
        reason = self._gate.reason(job_id) or FOR_TURN
        return _for_maui(self._gate) if reason == FOR_MAUI else reason

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._waiting))

    def __len__(self) -> int:
        return len(self._waiting)


def _own_cause(job: Job) -> str:
    if job.state is State.HELD or job.reason:
        return job.reason.text
    conditions = [":".join((kind, *jobs[:5])) for kind, jobs in job.request.dependencies]
    return f"waits for other jobs ({listed(conditions)})"


def _explain(core: Core, gate: Gate, job: Job) -> Explanation:
    if job.state is State.HELD:
        if job.reason.by:
            return Explanation(f"is {job.reason.text}")
        return Explanation(f"is held: {job.reason.text}" if job.reason else "is held; `cmalter --release` lets it go")
    if job.state is not State.QUEUED:
        state = f"has ended as {job.state}" if job.state in FINAL else f"is {job.state}"
        if job.state is State.CLEANUP:
            state = "is in cleanup"
        return Explanation(state + (f": {job.reason.text}" if job.reason else ""))
    if job.awaits_dependencies:
        return Explanation(_own_cause(job))
    now, otherwise = time.time(), FOR_TURN if core.settings.scheduler == "builtin" else _for_maui(gate)
    explanation = explain(gate.scheduler.snapshot(now, forecast.DEPTH), job, now, otherwise)
    # When Maui will act on a job that could start is not known here.
    is_up_to_maui = otherwise != FOR_TURN and explanation.sentence.startswith(otherwise)
    return Explanation(otherwise) if is_up_to_maui else explanation


def install(core: Core, gate: Gate) -> None:
    def answer(job_id: str) -> dict[str, Any]:
        job = core.ledger.first(job_id)
        if job.id != job_id and (tasks := core.ledger.live_tasks(job.number).values()):
            job = next((task for task in tasks if task.id in core.ledger.waiting), next(iter(tasks)))
        sentence, expected_at, nodes = _explain(core, gate, job)
        return {"id": job.id, "state": job.state.value, "why": sentence, "expected_at": expected_at, "nodes": nodes}

    def why(caller: Caller, job_id: JobId) -> Future[dict[str, Any]]:
        """For an array, the answer is about its first waiting task."""
        return core.wiki.call(answer, job_id)

    core.waiting_reasons = WaitingReasons(core, gate)
    core.methods.add("why", why)
