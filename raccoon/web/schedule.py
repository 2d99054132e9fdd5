"""Nodes against time, and the gaps in which a new job could start at once. Positions are in percent of the chart."""

import itertools
import math
import time
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import NamedTuple

from raccoon.model.node import Node, NodeState
from raccoon.model.states import State
from raccoon.turns import in_turns
from raccoon.web.nodes import NodeRow
from raccoon.web.query import SPANS
from raccoon.web.snapshot import Snapshot, Stay

_TICKS = (180, 600, 1800, 7200, 14400, 43200, 172800)  # seconds between marks, for each of SPANS
_LEAST_GAP_SECONDS = 60
_MOST_GAPS = 6
_SLACK_SECONDS = 2


class Bar(NamedTuple):
    stay: Stay
    left: float
    width: float
    top: float
    height: float


class Closed(NamedTuple):
    label: str
    start: float
    end: float
    left: float
    width: float


class Gap(NamedTuple):
    processors: int
    seconds: float

    @property
    def is_endless(self) -> bool:
        return self.seconds == math.inf


class _Lane(NamedTuple):
    """Some neighbouring processors of a node."""

    first: int
    size: int
    free_at: float


class Schedule:
    def __init__(self, snapshot: Snapshot, planned: Iterable[Stay], span: str) -> None:
        self._snapshot, self._now = snapshot, (now := snapshot.now)
        stays = [
            # One that is past its limit is being stopped, and still holds its processors.
            Stay(job, now, now + max(1, job.request.wall_seconds - job.elapsed_seconds(now)), job.shares, "running")
            for job in in_turns(snapshot.active.values())
            if job.state is not State.SUSPENDED
        ]
        coming = (stay._replace(start=max(now, stay.start)) for stay in planned if stay.end > now)
        stays += sorted(coming, key=lambda stay: stay.start)
        self.is_empty = not stays and not snapshot.closures
        self.span = span or _fitting_span(sorted(stay.end - now for stay in stays))
        self._seconds = SPANS[self.span]
        self._on_node: defaultdict[str, list[tuple[Stay, int]]] = defaultdict(list)
        for stay in stays:
            for share in in_turns(stay.shares):
                if share.node in snapshot.nodes:
                    self._on_node[share.node].append((stay, stay.job.cpus_held(share, snapshot.nodes)))

    def _place(self, moment: float) -> float:
        return round(min(100, max(0, 100 * (moment - self._now) / self._seconds)), 2)

    def ticks(self) -> Iterator[tuple[float, str]]:
        step, offset = dict(zip(SPANS, _TICKS, strict=True))[self.span], time.localtime(self._now).tm_gmtoff
        first = math.ceil((self._now + offset) / step) * step - offset
        for moment in range(first, int(self._now + self._seconds), step):
            local = time.localtime(moment)
            form = "%a %d" if step >= 86400 or local[3:5] == (0, 0) else "%H:%M"
            yield self._place(moment), time.strftime(form, local)

    def bands(self, rows: Iterable[NodeRow]) -> list[list[NodeRow]]:
        """Neighbours that would be drawn the same, together."""

        def look(row: NodeRow) -> object:
            stays = [(stay.job.id, cpus) for stay, cpus in self._on_node[row.name]]
            return row.state, row.node and row.node.cpus, stays, [row.name in c.nodes for c in self._snapshot.closures]

        return [list(alike) for _, alike in itertools.groupby(in_turns(rows), look)]

    def outline(self, kinds: Container[str]) -> str:
        """The share of all processors that such jobs hold over time, as an SVG path in a box of 100 by 100."""
        changes: Counter[float] = Counter()
        for stays in in_turns(self._on_node.values()):
            for stay, cpus in stays:
                if stay.kind in kinds:
                    changes[stay.start] += cpus
                    changes[stay.end] -= cpus
        moments, whole = sorted(changes), sum(node.cpus for node in self._snapshot.nodes.values()) or 1
        held = zip(moments, itertools.accumulate(changes[moment] for moment in moments), strict=True)
        heights = {round(self._place(moment), 1): min(100, 100 * cpus / whole) for moment, cpus in in_turns(held)}
        return f"M0 100{''.join(f'H{x}V{100 - height:.1f}' for x, height in heights.items())}Z"

    def bars(self, node: Node) -> list[Bar]:
        """A job's height is its share of the node's processors."""
        lanes, pieces = [_Lane(0, max(1, node.cpus), 0)], list[tuple[Stay, int, int]]()
        for stay, cpus in in_turns(self._on_node[node.name]):
            if stay.start < self._now + self._seconds:
                pieces += ((stay, first, size) for first, size in _take(lanes, stay, cpus))
        unit = 100 / (lanes[-1].first + lanes[-1].size)
        return [
            Bar(stay, *self._extent(stay.start, stay.end), round(first * unit, 2), round(size * unit, 2))
            for stay, first, size in pieces
        ]

    def _extent(self, start: float, end: float) -> tuple[float, float]:
        return self._place(start), round(max(0.3, self._place(end) - self._place(start)), 2)

    def closed(self, node: Node) -> Iterator[Closed]:
        for closure in self._snapshot.closures:
            if node.name in closure.nodes and closure.start < self._now + self._seconds and closure.end > self._now:
                label = closure.label.partition(" (")[0] if self._snapshot.hide_names else closure.label
                yield Closed(label, closure.start, closure.end, *self._extent(closure.start, closure.end))

    def gaps(self) -> list[Gap]:
        """How many processors stay free for how long. A merely planned start is no obstacle: backfill may pass it."""
        losses: Counter[float] = Counter()
        for node in in_turns(self._snapshot.nodes.values()):
            if node.state is NodeState.UP:
                for moment, count in self._losses(node):
                    losses[moment] += count
        found, free = [], sum(losses.values())
        for moment in sorted(losses):
            if free and losses[moment] and moment - self._now >= _LEAST_GAP_SECONDS:
                found.append(Gap(free, moment - self._now))
            free -= losses[moment]
        return found if len(found) <= _MOST_GAPS else [*found[: _MOST_GAPS - 1], found[-1]]

    def _losses(self, node: Node) -> Iterator[tuple[float, int]]:
        """When each of the node's processors is first needed."""
        closures = self._snapshot.closures
        closes = min((c.start for c in closures if node.name in c.nodes and c.end > self._now), default=math.inf)
        changes: Counter[float] = Counter()
        for stay, cpus in self._on_node[node.name]:
            if stay.kind != "planned":
                changes[stay.start] -= cpus
                changes[stay.end] += cpus
        least = free = node.cpus
        for moment in itertools.takewhile(lambda moment: moment < closes, sorted(changes)):
            free += changes[moment]
            if max(0, free) < least:
                yield moment, least - max(0, free)
                least = max(0, free)
        yield closes, least


def _fitting_span(ends: Sequence[float]) -> str:
    """Most jobs end within it; a few long ones should not squeeze the rest."""
    wanted = ends[len(ends) * 3 // 4] if ends else SPANS["4h"]
    return next((name for name, seconds in SPANS.items() if seconds >= wanted), list(SPANS)[-1])


def _take(lanes: list[_Lane], stay: Stay, cpus: int) -> list[tuple[int, int]]:
    """Give a job the first free lanes. Jobs that share processors get further ones, so that none hides another."""
    taken: list[tuple[int, int]] = []
    # The plan was made a moment ago, so its times and the running jobs' may differ a little.
    start, index = stay.start + _SLACK_SECONDS * (stay.kind != "running"), 0
    while cpus:
        if index == len(lanes):
            lanes.append(_Lane(lanes[-1].first + lanes[-1].size, cpus, 0))
        first, size, free_at = lanes[index]
        if free_at <= start:
            count = min(size, cpus)
            rest = [_Lane(first + count, size - count, free_at)] if count < size else []
            lanes[index : index + 1] = [_Lane(first, count, stay.end), *rest]
            if taken and sum(taken[-1]) == first:
                taken[-1] = taken[-1][0], taken[-1][1] + count
            else:
                taken.append((first, count))
            cpus -= count
        index += 1
    return taken
