"""Writing runs in the Standard Workload Format, version 2.2.

It lists jobs in the order of submission, and logs in the order of ending. A temporary database on disk sorts them.
"""

import contextlib
import sqlite3
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import TextIO

from raccoon.accounting.runs import Run
from raccoon.model.errors import Fault, RaccoonError

_UNKNOWN = -1
_STATUS = {"completed": 1, "cancelled": 5}
_PEAK = """
    SELECT max(busy) FROM (SELECT sum(step) OVER (ORDER BY at) AS busy FROM (
        SELECT started AS at, processors AS step FROM runs UNION ALL SELECT started + ran, -processors FROM runs
    ))
"""


def write_swf(out: TextIO, runs: Iterable[Run], machine_processors: int = 0) -> None:
    """A machine whose size is not given is taken to have the most processors that were ever busy at once."""
    try:
        with contextlib.closing(sqlite3.connect("")) as db:
            db.execute("CREATE TABLE runs (queued, started, ran, processors, rest)")
            db.executemany("INSERT INTO runs VALUES (?, ?, ?, ?, ?)", _rows(runs))
            count, began_at, widest = db.execute("SELECT count(*), min(queued), max(processors) FROM runs").fetchone()
            size = max(widest or 0, machine_processors or db.execute(_PEAK).fetchone()[0] or 0)
            header = {
                "Version": "2.2",
                "Conversion": "raccoon acct",
                "MaxJobs": count,
                "MaxRecords": count,
                "UnixStartTime": began_at or 0,
                "MaxProcs": size,
                "Note": "each run is a job of at least 1 s; one that had no time limit has its run time as its limit",
            }
            out.writelines(f"; {key}: {value}\n" for key, value in header.items())
            in_order = db.execute("SELECT queued, rest FROM runs ORDER BY queued, started, rowid")
            out.writelines(f"{n} {queued - began_at} {rest}\n" for n, (queued, rest) in enumerate(in_order, 1))
    except sqlite3.OperationalError as error:
        raise RaccoonError(f"cannot sort the jobs: {error}; set TMPDIR to a folder with room", Fault.STORAGE) from None


def _rows(runs: Iterable[Run]) -> Iterator[tuple[int, int, int, int, str]]:
    numbers: dict[str, dict[str, int]] = defaultdict(dict)

    def number(kind: str, name: str | None) -> int:
        return numbers[kind].setdefault(name, len(numbers[kind]) + 1) if name else _UNKNOWN

    for run in runs:
        ran, size = max(1, run.elapsed_seconds), run.processors
        rest = (
            run.wait_seconds,
            ran,
            size,
            _UNKNOWN if run.cpu_seconds is None else run.cpu_seconds // size,
            _UNKNOWN if run.peak_memory_bytes is None else run.peak_memory_bytes // 1024 // size,
            size,
            run.wall_seconds or ran,
            _UNKNOWN,  # memory asked for
            _STATUS.get(run.state, 0),
            number("user", run.user),
            number("group", run.group),
            _UNKNOWN,  # program
            number("queue", run.queue),
            *[_UNKNOWN] * 3,  # partition, preceding job, think time
        )
        yield run.queued_at, run.started_at, run.elapsed_seconds, size, " ".join(map(str, rest))
