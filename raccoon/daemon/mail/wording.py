"""The subject and text of each message. Users' text passes through `printable`, so it cannot start a line."""

import time
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from raccoon.model.job import Job
from raccoon.model.output import output_paths
from raccoon.model.states import FINAL, State
from raccoon.model.text import counted, printable
from raccoon.model.units import format_duration, format_size
from raccoon.node_names import fold
from raccoon.store.arrays import Span

_SUBJECT_NAME_CHARACTERS = 60
_HAPPENINGS = {
    "begin": "started",
    "requeue": "was requeued",
    "suspend": "was suspended",
    "held": "was held",
    "rejected": "was rejected",
}


class Text(NamedTuple):
    subject: str
    body: str


def about_job(cluster: str, job: Job, event: str) -> Text:
    ran = job.state in FINAL and job.started_at is not None
    fields = [
        ("Job", job.id),
        ("Name", job.request.name),
        ("Result" if job.state in FINAL else "State", job.state),
        ("Reason", job.reason.text),
        ("Exit status", job.exit_code),
        ("Signal", job.signal),
        *_request(job),
        ("Started", _moment(job.started_at)),
        ("Ended", _moment(job.ended_at)),
        ("Run time", format_duration(job.usage.wall_seconds) if ran else None),
        ("CPU time", format_duration(job.usage.cpu_seconds) if ran else None),
        ("Peak memory", format_size(job.usage.peak_memory_bytes) if ran else None),
        ("Nodes", fold([share.node for share in job.shares])),
        *(zip(("Output", "Errors"), output_paths(job), strict=True) if job.attempt else ()),
    ]
    happening = _HAPPENINGS.get(event, job.state.value)
    once = "" if job.request.array is None else f"This message stands for all such tasks of array {job.number}.\n"
    return Text(_subject(cluster, f"Job {job.id}", job, happening), f"{_table(fields)}\n{once}{_footer(job.id)}")


def about_array(
    cluster: str, last: Job, counts: Mapping[State, int], span: Span, unsuccessful: Sequence[tuple[int, str, str]]
) -> Text:
    result = ", ".join(f"{counts[state]:,} {state}" for state in State if state in counts)
    stdout = output_paths(last)[0]
    fields = [
        ("Array", f"{last.number}, of {counted(sum(counts.values()), 'task')}"),
        ("Name", last.request.name),
        ("Result", result),
        *_request(last),
        ("Started", _moment(span.started_at)),
        ("Ended", _moment(span.ended_at)),
        ("Nodes", fold(span.nodes)),
        ("Output", f"{stdout}, and likewise for the other tasks" if stdout and span.nodes else None),
    ]
    tasks = _table((f"{last.number}_{task}", f"{state}: {reason}") for task, state, reason in unsuccessful)
    listed = f"The first tasks that did not complete:\n{tasks}\n" if tasks else ""
    subject = _subject(cluster, f"Array {last.number}", last, f"ended: {result}")
    return Text(subject, f"{_table(fields)}\n{listed}{_footer(str(last.number))}")


def _request(job: Job) -> list[tuple[str, object]]:
    return [
        ("User", job.owner.user),
        ("Queue", job.request.current_queue),
        ("Processors", job.request.processors),
        ("Time limit", format_duration(job.request.wall_seconds)),
        ("Submitted", _moment(job.submitted_at)),
    ]


def _subject(cluster: str, what: str, job: Job, happening: str) -> str:
    return f"[{cluster}] {what} ({printable(job.request.name[:_SUBJECT_NAME_CHARACTERS])}) {happening}"


def _table(fields: Iterable[tuple[str, object]]) -> str:
    return "".join(f"{label + ':':<12} {printable(str(value))}\n" for label, value in fields if value not in (None, ""))


def _footer(job_id: str) -> str:
    return f"`cmstat {job_id}` shows more. `cmsubmit -m n` sends no mail.\n"


def _moment(seconds: float | None) -> str | None:
    return None if seconds is None else time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(seconds))
