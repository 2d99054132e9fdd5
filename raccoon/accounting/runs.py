"""A run: one stretch for which a job held processors, as its E or R record tells it."""

from collections.abc import Callable
from typing import NamedTuple

from raccoon.accounting import values
from raccoon.accounting.job_records import STATE_KEY
from raccoon.accounting.records import Record
from raccoon.model.errors import RaccoonError
from raccoon.model.nodespec import parse_nodespec

RUN_TYPES = "ER"
_NO_PROJECT = "_pbs_project_default"
_LAST_TIME = 250_000_000_000


class Run(NamedTuple):
    id: str
    name: str | None
    user: str | None
    group: str | None
    project: str | None
    queue: str | None
    state: str
    exit_status: int | None
    processors: int
    queued_at: int
    started_at: int
    ended_at: int
    wall_seconds: int | None  # the limit
    elapsed_seconds: int
    cpu_seconds: int | None
    peak_memory_bytes: int | None
    month: str

    @property
    def wait_seconds(self) -> int:
        return max(0, self.started_at - self.queued_at)

    @property
    def processor_seconds(self) -> int:
        return self.processors * self.elapsed_seconds


def project_of(record: Record) -> str | None:
    project = record.fields.get("account") or record.fields.get("project")
    return None if project == _NO_PROJECT else project


def run_of(record: Record) -> Run | None:
    """None for any other record; for that of a whole array, whose tasks have their own; or if the job never started."""
    fields = record.fields
    if record.type not in RUN_TYPES or "[]" in record.id or (record.type == "R" and "end" not in fields):
        return None

    def read(key: str, parse: Callable[[str], int]) -> int | None:
        try:
            return parse(fields[key]) if key in fields else None
        except RaccoonError as error:
            raise RaccoonError(f"{key}: {error}") from None

    started_at, ended_at = read("start", _unix_time), read("end", _unix_time)
    if ended_at is None:
        raise RaccoonError("the record of a job's end has no end time; it may have been cut short")
    elapsed = read("resources_used.walltime", values.seconds)
    if not started_at:
        if not elapsed:
            return None
        started_at = ended_at - elapsed
    status = read("Exit_status", values.whole)
    if status is None and record.type == "E":
        raise RaccoonError("the record of a job's end has no Exit_status; it may have been cut short")
    # TORQUE keeps a default ncpus=1 beside a node list, and old PBS names one slot of a large machine.
    processors = max(
        read("total_execution_slots", values.whole) or read("exec_host", values.slot_count) or 0,
        read("Resource_List.ncpus", values.whole) or 0,
    )
    state = "requeued" if record.type == "R" else "completed" if status == 0 else "failed"
    return Run(
        _raccoon_id(record.id) if STATE_KEY in fields else record.id,
        fields.get("jobname"),
        fields.get("user"),
        fields.get("group"),
        project_of(record),
        fields.get("queue"),
        fields.get(STATE_KEY, state),
        status,
        processors or read("Resource_List.nodes", lambda text: parse_nodespec(text).total_processors) or 1,
        read("qtime", _unix_time) or read("ctime", _unix_time) or started_at,
        started_at,
        ended_at,
        read("Resource_List.walltime", values.seconds),
        max(0, ended_at - started_at) if elapsed is None else elapsed,
        read("resources_used.cput", values.seconds),
        read("resources_used.mem", values.size_bytes),
        record.time[:7],
    )


def _unix_time(text: str) -> int:
    if not 0 <= (moment := values.whole(text)) < _LAST_TIME:
        raise RaccoonError(f"{text} is not a time in Unix seconds")
    return moment


def _raccoon_id(pbs_id: str) -> str:
    return pbs_id.partition(".")[0].replace("[", "_").removesuffix("]")
