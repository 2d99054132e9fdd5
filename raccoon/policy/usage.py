"""What jobs are charged, and the two ways in which that is remembered: by the hour, and fading."""

import math
from collections.abc import Iterator
from typing import NamedTuple

HOUR_SECONDS = 3600
# A project, a user, their faded use in processor-seconds, and its date.
PastUse = tuple[str, str, float, float]


class Charge(NamedTuple):
    """One run of one job, or the part of it so far."""

    project: str
    user: str
    rate: float  # processors times the charge factor
    seconds: float
    until: float
    is_shared: bool  # whether it counts against fair shares

    def by_hour(self) -> Iterator[tuple[int, float]]:
        """Processor-seconds in each hour since 1970. Time spent suspended is taken to have come first."""
        since = self.until - self.seconds
        for hour in range(int(since // HOUR_SECONDS), math.ceil(self.until / HOUR_SECONDS)):
            seconds = min(self.until, (hour + 1) * HOUR_SECONDS) - max(since, hour * HOUR_SECONDS)
            if seconds * self.rate > 0:
                yield hour, seconds * self.rate

    def faded(self, half_life_seconds: float) -> float:
        """What is left of it at its end."""
        return Meter(half_life_seconds, rate=self.rate).read(self.seconds)


class Meter:
    """Processor-seconds that fade, and that grow by `rate` while jobs run, so that no reading visits a job."""

    __slots__ = ("_mean_life", "_moment", "_value", "rate")

    def __init__(self, half_life_seconds: float, value: float = 0, moment: float = 0, rate: float = 0) -> None:
        self._mean_life = half_life_seconds / math.log(2)
        self._value, self._moment, self.rate = value, moment, rate

    def read(self, now: float) -> float:
        # A clock that is set back must not make use grow.
        gone = -math.expm1(min(0.0, self._moment - now) / self._mean_life)
        return self._value * (1 - gone) + self.rate * self._mean_life * gone

    def add(self, now: float, value: float = 0, rate: float = 0) -> None:
        self._value, self._moment = max(0.0, self.read(now) + value), now
        # Rounded, so that the rates of jobs that came and went add up to nothing.
        self.rate = round(self.rate + rate, 6)
