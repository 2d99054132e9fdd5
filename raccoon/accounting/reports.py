"""The rows of each report. Their keys are public."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from raccoon.accounting.logs import Entry
from raccoon.accounting.runs import Run

Row = dict[str, Any]

GROUPINGS = ("user", "group", "project", "queue", "month")
RECORD_KEYS = ("file", "line", "time", "type", "id", "fields", "text")
JOB_KEYS = (*Run._fields, "wait_seconds", "processor_hours", "efficiency")
TOTAL_KEYS = (
    "jobs",
    "unsuccessful",
    "requeues",
    "mean_wait_seconds",
    "max_wait_seconds",
    "processor_hours",
    "cpu_hours",
    "efficiency",
)


def record_rows(entries: Iterable[Entry]) -> Iterator[Row]:
    for file, line, record, _ in entries:
        yield dict(zip(RECORD_KEYS, (file, line, *record), strict=True))


def job_rows(runs: Iterable[Run]) -> Iterator[Row]:
    for run in runs:
        derived = run.wait_seconds, _hours(run.processor_seconds), _share(run.cpu_seconds, run.processor_seconds)
        yield dict(zip(JOB_KEYS, (*run, *derived), strict=True))


@dataclass
class _Totals:
    jobs: int = 0
    unsuccessful: int = 0
    requeues: int = 0
    wait_seconds: int = 0
    max_wait_seconds: int = 0
    processor_seconds: int = 0
    cpu_seconds: int = 0
    measured_seconds: int = 0  # the processor-seconds of the runs whose CPU time is known

    def add(self, run: Run) -> None:
        if run.state == "requeued":
            self.requeues += 1
        else:
            self.jobs += 1
            self.unsuccessful += run.state != "completed"
        self.wait_seconds += run.wait_seconds
        self.max_wait_seconds = max(self.max_wait_seconds, run.wait_seconds)
        self.processor_seconds += run.processor_seconds
        if run.cpu_seconds is not None:
            self.cpu_seconds += run.cpu_seconds
            self.measured_seconds += run.processor_seconds

    def row(self) -> Row:
        figures = (
            self.jobs,
            self.unsuccessful,
            self.requeues,
            round(self.wait_seconds / (self.jobs + self.requeues), 1),
            self.max_wait_seconds,
            _hours(self.processor_seconds),
            _hours(self.cpu_seconds),
            _share(self.cpu_seconds, self.measured_seconds),
        )
        return dict(zip(TOTAL_KEYS, figures, strict=True))


def total_rows(runs: Iterable[Run], grouping: str) -> list[Row]:
    totals: dict[str | None, _Totals] = defaultdict(_Totals)
    for run in runs:
        totals[getattr(run, grouping)].add(run)
    return [{grouping: key, **totals[key].row()} for key in sorted(totals, key=lambda key: key or "")]


def _hours(seconds: int) -> float:
    return round(seconds / 3600, 4)


def _share(part: int | None, whole: int) -> float | None:
    return round(part / whole, 4) if part is not None and whole else None
