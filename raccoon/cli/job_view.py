"""Jobs as text: the queue's table, and one job in detail."""

import functools
import shlex
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from raccoon.cli.table import local_time, print_fields, print_table
from raccoon.model.text import printable
from raccoon.model.units import format_duration, format_size
from raccoon.node_names import fold

_LONGEST_INDICES = 16
_format_limit = functools.cache(format_duration)
Record = Mapping[str, Any]
_HEADINGS = ("ID", "NAME", "USER", "QUEUE", "STATE", "PROCS", "TIME", "LIMIT", "NODES/REASON")


def print_queue(jobs: Sequence[Record]) -> None:
    now = time.time()
    rows = (_array_row(job) if "tasks" in job else _row(job, now) for job in jobs)
    print_table(_HEADINGS, rows, shrink=("NAME", "NODES/REASON"))


def _array_row(job: Record) -> tuple[object, ...]:
    summary = ", ".join(f"{count:,} {state}" for state, count in sorted(job["tasks"].items(), reverse=True))
    indices = job["array"] if len(job["array"]) <= _LONGEST_INDICES else "..."
    return (
        *(job["id"].partition("_")[0], job["name"], job["user"], job["queue"], _leading_state(job["tasks"])),
        *(job["processors"], "", _format_limit(job["wall_seconds"]), f"array {indices}: {summary}"),
    )


def _leading_state(states: Mapping[str, int]) -> str:
    order = ("running", "starting", "suspended", "cleanup", "queued", "held", "lost", "failed", "timeout", "cancelled")
    return next((state for state in order if state in states), "completed")


def _row(job: Record, now: float) -> tuple[object, ...]:
    elapsed = job["started_at"] and format_duration(max(0, (job["ended_at"] or now) - job["started_at"]))
    return (
        *(job["id"], job["name"], job["user"], job["queue"], job["state"], job["processors"]),
        *(elapsed, _format_limit(job["wall_seconds"]), job["reason"] or _nodes(job)),
    )


def _nodes(job: Record) -> str:
    names = set(job["task_nodes"])
    # A short list is not worth loading ClusterShell for.
    return ",".join(sorted(names)) if len(names) < 3 else fold(names)


def print_detail(job: Record) -> None:
    moved = f" (moved from {job['requested_queue']})" if job["requested_queue"] != job["queue"] else ""
    print_fields(
        [
            ("Job", job["id"]),
            ("Name", job["name"]),
            ("State", job["state"]),
            ("Reason", job["reason"]),
            ("Exit status", job["exit_code"]),
            ("Signal", job["signal"]),
            ("User", f"{job['user']} (group {job['group']})"),
            ("Queue", job["queue"] + moved),
            ("Project", job["project"]),
            ("Command", shlex.join(job["argv"] or ())),
            ("Directory", job["workdir"]),
            ("Output", job["stdout"]),
            ("Errors", job["stderr"] if job["stderr"] != job["stdout"] else None),
            ("Processors", str(job["processors"]) + (f" as {job['nodespec']}" if job["nodespec"] else "")),
            ("Nodes", _nodes(job)),
            ("Batch host", job.get("batch_host")),
            ("Not before", local_time(job["begin_at"])),
            ("Depends on", ",".join(":".join([entry["type"], *entry["jobs"]]) for entry in job["dependencies"])),
            *_use(job),
        ]
    )
    print("Events")
    for event in job["events"]:
        print(f"  {local_time(event['at'])}  {event['event']:<10} {printable(event['detail'])}".rstrip())


def _use(job: Record) -> Iterator[tuple[str, str | None]]:
    """What the job used, against what it asked for."""
    used, limit = job["used"], format_duration(job["wall_seconds"])
    memory = job["memory_bytes"] and f"{format_size(job['memory_bytes'])} per {job['memory_scope']}"
    yield "Time", f"{format_duration(used['wall_seconds'])} of {limit}" if job["started_at"] else f"limit {limit}"
    if not (job["started_at"] and job["ended_at"] and used["peak_memory_bytes"]):
        yield "Memory", memory and f"limit {memory}"
        return
    busy = used["cpu_seconds"] / max(used["wall_seconds"] * job["processors"], 1)
    cpu_limit = f" of {format_duration(job['cpu_seconds'])}" if job["cpu_seconds"] else ""
    yield "CPU time", f"{format_duration(used['cpu_seconds'])}{cpu_limit} ({busy:.0%} of its processors)"
    yield "Memory", f"peak {format_size(used['peak_memory_bytes'])}" + (f" of {memory}" if memory else "")
