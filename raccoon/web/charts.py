"""The history as line charts. A chart is drawn in a box of 1000 by 100, which the page stretches."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from raccoon.turns import in_turns
from raccoon.web import wording
from raccoon.web.history import MAX_SAMPLES, Figures
from raccoon.web.snapshot import Snapshot

_LEAST_SAMPLES = 20  # that the time axis has room for


class Line(NamedTuple):
    label: str
    latest: str
    path: str
    area: str


class Chart(NamedTuple):
    title: str
    top: str
    peak: str
    seconds: float
    lines: Sequence[Line]


def _round_up(value: float, binary: bool) -> float:
    unit = 1024.0 ** math.floor(math.log(value, 1024)) if binary else 1
    power = unit * 10.0 ** math.floor(math.log10(value / unit))
    return next(factor * power for factor in (1, 2, 3, 4, 5, 6, 8, 10, 20) if factor * power >= value)


def _most(values: Sequence[float]) -> float:
    return max(filter(math.isfinite, values), default=0)


class _Axis:
    def __init__(self, snapshot: Snapshot) -> None:
        step, now = snapshot.sample_seconds, snapshot.now
        self.samples = [sample for sample in snapshot.history if 0 <= now - sample.at <= step * MAX_SAMPLES]
        self._seconds = max(step * _LEAST_SAMPLES, now - self.samples[0].at if self.samples else 0)
        self._places = [round(1000 * (1 - (now - sample.at) / self._seconds)) for sample in self.samples]
        self._longest_step = 1000 * 4 * step / self._seconds

    def chart(
        self, title: str, series: dict[str, list[float]], write: Callable[[float], str], full: float = 1
    ) -> Chart:
        """The top is `full`, unless a value is above that."""
        peak = max(map(_most, series.values()))
        top = full if peak <= full else _round_up(peak, binary=write in (wording.size, wording.rate))
        lines = []
        for label, values in series.items():
            runs = list(self._runs(values, top))
            path = "".join(f"M{' '.join(run)}h0" for run in runs)
            area = "".join(f"M{run[0].split(',')[0]},100 {' '.join(run)}V100Z" for run in runs)
            lines.append(Line(label, write(values[-1] if values else math.nan), path, area))
        return Chart(title, write(top), write(peak), self._seconds, lines)

    def _runs(self, values: Sequence[float], top: float) -> Iterator[list[str]]:
        """The line breaks where nothing was measured."""
        run: list[str] = []
        before = 0
        for x, value in in_turns(zip(self._places, values, strict=True)):
            if run and (not math.isfinite(value) or x - before > self._longest_step):
                yield run
                run = []
            if math.isfinite(value):
                run.append(f"{x},{100 - 100 * max(0, value) / top:.1f}")
            before = x
        if run:
            yield run

    def machine_charts(self, figures: Sequence[Figures]) -> list[Chart]:
        def column(name: str) -> list[float]:
            return [getattr(each, name) for each in figures]

        busy = [min(wording.share(each.busy_cpus, each.cpus), 100) for each in figures]
        memory = _most(column("memory_bytes")) or 1 << 30
        return [
            self.chart("Load", {"": column("load")}, wording.number, _most(column("cpus")) or 1),
            self.chart("CPU busy", {"": busy}, wording.percent, 100),
            self.chart("Memory used", {"": column("used_memory_bytes")}, wording.size, memory),
            self.chart("Network", {"in": column("bytes_in"), "out": column("bytes_out")}, wording.rate, 1024),
        ]


def of_cluster(snapshot: Snapshot) -> list[Chart]:
    axis, cpus = _Axis(snapshot), sum(node.cpus for node in snapshot.nodes.values())
    allocated, queued = [float(s.allocated_cpus) for s in axis.samples], [float(s.queued_jobs) for s in axis.samples]
    return [
        axis.chart("Processors in use", {"": allocated}, wording.number, cpus or 1),
        axis.chart("Jobs queued", {"": queued}, wording.number, 10),
        *axis.machine_charts([sample.total for sample in axis.samples]),
    ]


def of_host(snapshot: Snapshot, name: str) -> list[Chart]:
    axis = _Axis(snapshot)
    return axis.machine_charts([sample.of(name) for sample in axis.samples])
