"""Which records a change of one of Raccoon's jobs gives, and what they say."""

from collections.abc import Callable, Iterable, Iterator
from typing import Protocol

from raccoon.accounting.records import format_fields
from raccoon.accounting.values import format_kilobytes, format_seconds
from raccoon.model.job import Job
from raccoon.model.reason import Code
from raccoon.model.states import FINAL, WAITING, State

STATE_KEY = "raccoon_state"
_NO_STATUS = -1
_KILLED = 256


class Event(Protocol):
    @property
    def at(self) -> float: ...
    @property
    def event(self) -> str: ...


def queued_message(job: Job) -> str:
    return format_fields({"queue": job.request.current_queue})


def records_of(
    before: Job, after: Job, server: str, events: Callable[[Job], Iterable[Event]]
) -> Iterator[tuple[str, str]]:
    """The type and message of each."""
    if before.state is State.STARTING and after.state is not State.STARTING:
        yield "S", format_fields(_start_fields(after, server, events(after)))
    if _is_cut_short(before, after):
        if after.reason.code in (Code.CANCELLED, Code.REJECTED) and after.reason.by:
            yield "D", format_fields({"requestor": f"{after.reason.by}@{server}"})
        else:
            yield "A", format_fields({"reason": after.reason.text})
    if before.state is State.CLEANUP and after.state is not State.CLEANUP:
        # A job that waits again has forgotten its run, all but the use, which is complete only now.
        run = before._replace(usage=after.usage, shares=before.original_shares or before.shares)
        state = after.state.value if after.state in FINAL else "requeued"
        fields = _start_fields(run, server, events(run)) | _end_fields(run, state)
        yield "E" if after.state in FINAL else "R", format_fields(fields)
    elif before.state in FINAL and after.state in WAITING:
        yield "R", ""
    if before.request.current_queue != after.request.current_queue:
        yield "Q", queued_message(after)


def _is_cut_short(before: Job, after: Job) -> bool:
    if before.state in WAITING:
        return after.state in FINAL
    if before.state is after.state is State.CLEANUP and after.outcome is State.FAILED:
        # The failure has since been traced to a node.
        return after.reason.code is not before.reason.code
    if after.outcome is before.outcome:
        return False
    # A program that fails by itself gets its outcome only as it ends.
    ordered_to_fail = after.outcome is State.FAILED and after.state is not State.CLEANUP
    return ordered_to_fail or after.outcome in (State.CANCELLED, State.TIMEOUT, State.LOST)


def _start_fields(job: Job, server: str, events: Iterable[Event]) -> dict[str, object]:
    request, started_at = job.request, job.started_at
    assert started_at is not None
    last = {event.event: event.at for event in events if event.at <= started_at}
    queued_at = last.get("queued", job.submitted_at) if job.attempt > 1 else job.submitted_at
    eligible_at = max(queued_at, request.begin_at, *(last.get(name, 0) for name in ("queued", "released", "eligible")))
    spec = request.nodespec and request.nodespec.text
    memory = request.memory_bytes * (len(job.shares) if request.memory_scope == "node" else 1)
    return {
        "user": job.owner.user,
        "group": job.owner.group,
        "account": request.project,
        "jobname": request.name,
        "queue": request.current_queue,
        "ctime": int(job.submitted_at),
        "qtime": int(queued_at),
        "etime": int(eligible_at),
        "start_count": job.attempt,
        "start": int(started_at),
        "owner": f"{job.owner.user}@{server}",
        "exec_host": "+".join(f"{s.node}/0" + (f"-{s.cpus - 1}" if s.cpus > 1 else "") for s in job.shares),
        "Resource_List.ncpus": request.processors,
        "Resource_List.nodect": len(job.shares),
        "Resource_List.neednodes": spec,
        "Resource_List.nodes": spec,
        "Resource_List.walltime": format_seconds(request.wall_seconds),
        "Resource_List.cput": format_seconds(request.cpu_seconds) if request.cpu_seconds else None,
        f"Resource_List.{'pmem' if request.memory_scope == 'process' else 'mem'}": (
            format_kilobytes(memory) if memory else None
        ),
        "Resource_List.arch": request.arch,
    }


def _end_fields(job: Job, state: str) -> dict[str, object]:
    assert job.ended_at is not None
    status = _KILLED + job.signal if job.signal else job.exit_code
    return {
        "total_execution_slots": sum(share.cpus for share in job.shares),
        "unique_node_count": len(job.shares),
        "end": int(job.ended_at),
        # Report tools take 0 for success, which a job that tidies up when it is cancelled must not claim.
        "Exit_status": 0 if state == State.COMPLETED else status or _NO_STATUS,
        STATE_KEY: state,
        "resources_used.cput": format_seconds(job.usage.cpu_seconds),
        "resources_used.mem": format_kilobytes(job.usage.peak_memory_bytes),
        "resources_used.walltime": format_seconds(job.usage.wall_seconds),
    }
