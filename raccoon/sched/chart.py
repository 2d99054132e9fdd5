"""A simulation's utilisation and waits, drawn as SVG."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from lxml import etree
from lxml.builder import ElementMaker

from raccoon.model.text import printable
from raccoon.sched.simulation import Run

_SVG = "http://www.w3.org/2000/svg"
_E = ElementMaker(namespace=_SVG, nsmap={None: _SVG})
_BINS = 120
_LEFT, _WIDTH, _HEIGHT = 60, 840, 170
_UNITS = (("days", 86400), ("hours", 3600), ("minutes", 60), ("seconds", 1))


class _Series(NamedTuple):
    label: str
    colour: str
    values: Sequence[float]


def draw(runs: Sequence[Run], processors: int, title: str) -> bytes:
    first = min(run.job.submitted_at for run in runs)
    span = max(run.job.ended_at or 0 for run in runs) - first
    step = span / _BINS
    busy, waits = [0.0] * _BINS, [list[float]() for _ in range(_BINS)]
    for job, wait_seconds, run_seconds in runs:
        waits[min(_BINS - 1, int((job.submitted_at - first) / step))].append(wait_seconds)
        end = ((job.ended_at or 0) - first) / step
        start = end - run_seconds / step
        for index in range(max(0, int(start)), min(_BINS, math.ceil(end))):
            busy[index] += (min(end, index + 1) - max(start, index)) * 100 * job.request.processors / processors
    unit, size = _unit(max(run.wait_seconds for run in runs), _UNITS[1:])
    longest = _Series("longest", "#e0a060", [max(each, default=0) / size for each in waits])
    mean = _Series("mean", "#7a3400", [sum(each) / max(1, len(each)) / size for each in waits])
    root = _E.svg(
        {"viewBox": "0 0 930 550", "font-family": "sans-serif", "font-size": "12", "role": "img"},
        _E.title(printable(title)),
        _E.rect(width="930", height="550", fill="white"),
        _text(printable(title), _LEFT, 24, size=16),
        _panel(70, "Processors in use (%)", [_Series("", "#3b75af", busy)], 100, span),
        _panel(320, f"Wait by time of submission ({unit})", [longest, mean], max(longest.values) or 1, span),
    )
    return etree.tostring(root, xml_declaration=True, encoding="UTF-8")


def _unit(seconds: float, units: Sequence[tuple[str, int]]) -> tuple[str, int]:
    return next((unit for unit in units if seconds >= 3 * unit[1]), units[-1])


def _tick(most: float) -> float:
    """A round step that divides an axis into about five."""
    power = 10.0 ** math.floor(math.log10(most / 6))
    return next(factor * power for factor in (1, 2, 5, 10) if most / (factor * power) <= 6)


def _text(words: str, x: float, y: float, anchor: str = "start", size: int = 12) -> etree._Element:
    return _E.text(words, {"x": f"{x:.1f}", "y": f"{y:.1f}", "text-anchor": anchor, "font-size": str(size)})


def _panel(top: int, heading: str, series: Sequence[_Series], most: float, span_seconds: float) -> etree._Element:
    panel = _E.g(_text(heading, 0, -12, size=14), transform=f"translate({_LEFT} {top})")
    ticks = math.ceil(most / (tick := _tick(most)))
    for index in range(ticks + 1):
        y = _HEIGHT * (1 - index / ticks)
        panel.extend([_E.path(d=f"M0 {y:.1f}H{_WIDTH}", stroke="#ddd"), _text(f"{index * tick:g}", -8, y + 4, "end")])
    for position, (label, colour, values) in enumerate(series):
        steps = (
            f"V{_HEIGHT * (1 - value / (ticks * tick)):.1f}H{_WIDTH * (index + 1) / _BINS:g}"
            for index, value in enumerate(values)
        )
        panel.append(_E.path(d=f"M0 {_HEIGHT}{''.join(steps)}V{_HEIGHT}Z", fill=colour))
        if label:
            x = _WIDTH - 140 + 80 * position
            panel.extend([_E.path(d=f"M{x} -22h12v12h-12Z", fill=colour), _text(label, x + 17, -12)])
    unit, size = _unit(span_seconds, _UNITS)
    length = span_seconds / size
    for index in range(int(length / (tick := _tick(length))) + 1):
        panel.append(_text(f"{index * tick:g}", _WIDTH * index * tick / length, _HEIGHT + 18, "middle"))
    panel.append(_text(f"{unit} from the first submission", _WIDTH / 2, _HEIGHT + 36, "middle"))
    return panel
