"""A job as users and programs see it. These keys are public."""

from collections.abc import Mapping
from typing import Any

from raccoon.model.job import MASTER_HOST, NO_TASK, Job
from raccoon.model.job_lists import format_array, format_dependencies
from raccoon.model.output import output_paths
from raccoon.model.reason import Code, Reason
from raccoon.model.states import State


def summarise(job: Job, waiting_reasons: Mapping[str, Reason]) -> dict[str, Any]:
    """What a line of the queue's table shows."""
    request, reason = job.request, job.shown_reason
    if job.state is State.QUEUED and job.awaits_dependencies:
        reason = Reason(Code.DEPENDENCY, f"waits for its dependency {format_dependencies(request.dependencies)[:200]}")
    elif job.state is State.QUEUED:
        reason = waiting_reasons.get(job.id, reason)
    return {
        "id": job.id,
        "name": request.name,
        "user": job.owner.user,
        "queue": request.current_queue,
        "state": str(job.state),
        "reason": reason.text or None,
        "reason_code": str(reason.code) or None,
        "processors": request.processors,
        "wall_seconds": request.wall_seconds,
        "task_nodes": job.task_nodes if job.shares else (),
        "started_at": job.started_at,
        "ended_at": job.ended_at,
    }


def describe(job: Job, waiting_reasons: Mapping[str, Reason]) -> dict[str, Any]:
    """What anyone may know of a job."""
    record = summarise(job, waiting_reasons)
    record["stdout"], record["stderr"] = output_paths(job)
    return record | {
        "group": job.owner.group,
        "project": job.request.project or None,
        "submitted_at": job.submitted_at,
        "exit_code": job.exit_code,
        "signal": job.signal,
    }


def describe_fully(job: Job, waiting_reasons: Mapping[str, Reason], now: float) -> dict[str, Any]:
    request = job.request
    return describe(job, waiting_reasons) | {
        "array": request.array and format_array(request.array),
        "array_index": None if job.task == NO_TASK else job.task,
        "requested_queue": request.queue,
        "attempt": job.attempt,
        "batch_host": None if job.batch_host in ("", MASTER_HOST) else job.batch_host,
        "nodespec": request.nodespec and request.nodespec.text,
        "memory_bytes": request.memory_bytes or None,
        "memory_scope": request.memory_scope if request.memory_bytes else None,
        "cpu_seconds": request.cpu_seconds or None,
        "begin_at": request.begin_at or None,
        "dependencies": [{"type": kind, "jobs": jobs} for kind, jobs in request.dependencies],
        "workdir": request.workdir,
        "used": job.usage._replace(wall_seconds=job.elapsed_seconds(now))._asdict(),
    }
