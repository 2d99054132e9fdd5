"""An administrator's reservation of nodes, for maintenance or for special runs."""

import datetime
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from raccoon.model.rules import Closure

PERIOD_DAYS = {"day": 1, "week": 7}
_HORIZON_SECONDS = 15 * 86400


class Reservation(NamedTuple):
    name: str
    nodes: tuple[str, ...]
    start: float
    seconds: int
    every: str = ""  # a key of PERIOD_DAYS, if it recurs
    until: float | None = None  # it does not begin again after this
    users: tuple[str, ...] = ()
    projects: tuple[str, ...] = ()
    reason: str = ""

    def starts(self, now: float) -> Iterator[float]:
        """Of the times that are in force or ahead. They keep their local time of day across clock changes."""
        if not self.every:
            if self.start + self.seconds > now:
                yield self.start
            return
        days, first = PERIOD_DAYS[self.every], datetime.datetime.fromtimestamp(self.start)
        for count in itertools.count(max(0, int((now - self.start - self.seconds) / (days * 86400)) - 1)):
            start = (first + datetime.timedelta(days=count * days)).timestamp() if count else self.start
            if self.until is not None and start > self.until:
                return
            if start + self.seconds > now:
                yield start

    def closures(self, now: float) -> Iterator[Closure]:
        """Beyond the horizon one closure stands for all the rest, so no job is promised a start that cannot be kept."""
        label = f"reservation {self.name}" + (f" ({self.reason})" if self.reason else "")
        whole = Closure(frozenset(self.nodes), 0, 0, label, frozenset(self.users), frozenset(self.projects))
        for count, start in enumerate(self.starts(now)):
            if count and start > now + _HORIZON_SECONDS:
                yield whole._replace(start=start, end=math.inf if self.until is None else self.until + self.seconds)
                return
            yield whole._replace(start=start, end=start + self.seconds)
