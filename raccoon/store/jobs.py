"""Jobs and their events as rows."""

import json
import sqlite3
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from raccoon.model.job import NO_TASK, Job, Share, Usage, format_id
from raccoon.model.reason import NO_REASON, Code, Reason
from raccoon.model.states import FINAL, State
from raccoon.model.text import printable
from raccoon.store import submissions
from raccoon.store.encoding import decode_owner, decode_request, encode_request

_CHANGING = (
    "state, reason, hold, awaits_dependencies, attempt, shares, started_at, ended_at, suspended_by, suspended_at,"
    " suspended_seconds, outcome, exit_code, signal, cpu_seconds, peak_memory_bytes, wall_seconds,"
    " reason_code, reason_by, batch_host, false_starts, original_shares"
)
_SELECT = (
    f"SELECT number, task, owner, coalesce(altered, request), submitted_at, {_CHANGING}"
    " FROM jobs CROSS JOIN submissions USING (number)"
    " LEFT JOIN (SELECT id, altered FROM altered_requests) ON id = altered_request"
)
_SELECT_UNSUCCESSFUL = _SELECT.replace("FROM jobs", "FROM jobs INDEXED BY unsuccessful_jobs")
_UPDATE = f"UPDATE jobs SET (live, {_CHANGING}) = ({', '.join('?' * 23)}) WHERE number = ? AND task = ?"
_STATES = {state.value: state for state in State}
_CODES = {code.value: code for code in Code}
_UNUSED = Usage()


class Event(NamedTuple):
    at: float
    event: str
    detail: str
    code: Code = Code.NONE  # of the reason, if `detail` quotes one


def insert(db: sqlite3.Connection, jobs: Sequence[Job]) -> None:
    """One submission's jobs, which differ only in their ids."""
    like, tasks = jobs[0], json.dumps([job.task for job in jobs])
    reason = printable(like.reason.text), like.reason.code.value, printable(like.reason.by)
    db.execute(
        "INSERT INTO jobs (number, state, reason, reason_code, reason_by, hold, awaits_dependencies, task)"
        " SELECT ?, ?, ?, ?, ?, ?, ?, value FROM json_each(?)",
        (like.number, like.state.value, *reason, like.hold, like.awaits_dependencies, tasks),
    )


def update(db: sqlite3.Connection, job: Job) -> None:
    db.execute(
        _UPDATE,
        (
            job.state not in FINAL,
            job.state.value,
            printable(job.reason.text),
            job.hold,
            job.awaits_dependencies,
            job.attempt,
            json.dumps(job.shares) if job.shares else None,
            job.started_at,
            job.ended_at,
            job.suspended_by,
            job.suspended_at,
            job.suspended_seconds,
            job.outcome and job.outcome.value,
            job.exit_code,
            job.signal,
            *job.usage,
            job.reason.code.value,
            printable(job.reason.by),
            job.batch_host,
            job.false_starts,
            json.dumps(job.original_shares) if job.original_shares else None,
            job.number,
            job.task,
        ),
    )


def add_request(db: sqlite3.Connection, job: Job) -> int | None:
    """Keep an altered request, and return its id for `set_request`."""
    values = job.number, encode_request(job.request)
    return db.execute("INSERT INTO altered_requests (number, altered) VALUES (?, ?)", values).lastrowid


def set_request(db: sqlite3.Connection, job: Job, request_id: int | None) -> None:
    db.execute("UPDATE jobs SET altered_request = ? WHERE number = ? AND task = ?", (request_id, job.number, job.task))


def _shares(text: str) -> tuple[Share, ...]:
    return tuple(Share(node, cpus, memory, tuple(gpus)) for node, cpus, memory, gpus in json.loads(text))


def _job(row: Sequence[Any]) -> Job:
    number, task, owner, request, submitted_at, state, reason, hold, awaits, attempt, shares = row[:11]
    started_at, ended_at, suspended_by, suspended_at, suspended_seconds, outcome, exit_code, signal = row[11:19]
    code, by, batch_host, false_starts, original_shares = row[22:]
    return Job(
        format_id(number, task),
        number,
        task,
        decode_owner(owner),
        decode_request(request),
        submitted_at,
        _STATES[state],
        Reason(_CODES.get(code, Code.OTHER), reason, by) if code else NO_REASON,
        hold,
        bool(awaits),
        attempt,
        _shares(shares) if shares else (),
        started_at,
        ended_at,
        suspended_by,
        suspended_at,
        suspended_seconds,
        _STATES.get(outcome),
        exit_code,
        signal,
        Usage(*row[19:22]) if attempt else _UNUSED,
        batch_host,
        false_starts,
        _shares(original_shares) if original_shares else (),
    )


def _select(db: sqlite3.Connection, clauses: str, *values: object) -> Iterator[Job]:
    return map(_job, db.execute(f"{_SELECT} {clauses}", values))


def live(db: sqlite3.Connection, after: tuple[int, int] = (0, 0)) -> Iterator[Job]:
    """Unfinished jobs in the order of their ids."""
    return _select(db, "WHERE live AND (number, task) > (?, ?) ORDER BY number, task", *after)


def any_live(db: sqlite3.Connection) -> bool:
    """Whether any job is unfinished. It works on every format, so also before a daemon has migrated the database."""
    return db.execute("SELECT 1 FROM jobs WHERE live LIMIT 1").fetchone() is not None


def recent(db: sqlite3.Connection, since: float, after: tuple[int, int] = (0, 0)) -> Iterator[Job]:
    """Unfinished jobs and those that ended since a time, in the order of their ids."""
    return _select(db, "WHERE (live OR ended_at >= ?) AND (number, task) > (?, ?) ORDER BY number, task", since, *after)


def last_finished(db: sqlite3.Connection, count: int) -> list[Job]:
    """Newest first."""
    return list(_select(db, "WHERE NOT live ORDER BY ended_at DESC LIMIT ?", count))


def named(db: sqlite3.Connection, number: int, task: int, after: tuple[int, int] = (0, 0)) -> Iterator[Job]:
    """The job with this id, or all the tasks of the array with this number."""
    if task != NO_TASK:
        return _select(db, "WHERE number = ? AND task = ? AND (number, task) > (?, ?)", number, task, *after)
    if number < after[0]:
        return iter(())
    first = after[1] + 1 if number == after[0] else NO_TASK
    return _select(db, "WHERE number = ? AND task >= ? ORDER BY task", number, first)


def first_unsuccessful(db: sqlite3.Connection, number: int, task: int) -> Job | None:
    """This job, or a task of this array, if it has ended without completing."""
    clauses = "WHERE number = ? AND ? IN (task, -1) AND NOT live AND state != 'completed' LIMIT 1"
    return next(map(_job, db.execute(f"{_SELECT_UNSUCCESSFUL} {clauses}", (number, task))), None)


def was_cancelled(db: sqlite3.Connection, number: int, task: int) -> bool:
    """This job, or any task of this array."""
    query = "SELECT 1 FROM jobs WHERE number = ? AND task BETWEEN ? AND ? AND state = 'cancelled' LIMIT 1"
    return db.execute(query, (number, task, 2**31 if task == NO_TASK else task)).fetchone() is not None


def count_states(db: sqlite3.Connection, number: int) -> dict[State, int]:
    rows = db.execute("SELECT state, count(*) FROM jobs WHERE number = ? GROUP BY state", (number,))
    return {_STATES[state]: count for state, count in rows}


def expired_numbers(db: sqlite3.Connection, before: float, limit: int) -> list[int]:
    """Submissions all of whose jobs ended before a time."""
    rows = db.execute(
        "SELECT number FROM (SELECT DISTINCT number FROM jobs INDEXED BY finished_jobs"
        "  WHERE NOT live AND ended_at < :before) AS old"
        " WHERE NOT EXISTS (SELECT 1 FROM jobs WHERE number = old.number AND (live OR ended_at >= :before))"
        " LIMIT :limit",
        {"before": before, "limit": limit},
    )
    return [number for (number,) in rows]


def add_event(db: sqlite3.Connection, job: Job, event: Event) -> None:
    db.execute(
        "INSERT INTO events VALUES (?, ?, ?, ?, ?, ?)",
        (job.number, job.task, event.at, event.event, printable(event.detail), event.code.value),
    )


def events(db: sqlite3.Connection, job: Job) -> list[Event]:
    rows = db.execute(
        "SELECT at, event, detail, reason_code FROM events WHERE number = ? AND task = ? ORDER BY rowid",
        (job.number, job.task),
    )
    stored = (Event(at, event, detail, _CODES.get(code, Code.OTHER)) for at, event, detail, code in rows)
    return [Event(job.submitted_at, "submitted", ""), *stored]


def exists(db: sqlite3.Connection, number: int, task: int) -> bool:
    if task == NO_TASK:
        return submissions.exists(db, number)
    return db.execute("SELECT 1 FROM jobs WHERE number = ? AND task = ?", (number, task)).fetchone() is not None
