"""The use over time of one counted thing, such as a licence or a user's cap on processors."""

from collections.abc import Mapping

from raccoon.model.rules import Quota
from raccoon.sched.profile import NEVER, NOW


class Pool:
    def __init__(self, holders: Mapping[str, tuple[float, int]], used: int) -> None:
        """`holders` gives each active job's end and amount, and `used` is their sum."""
        self.used = used
        self.is_reserved = False
        self._holders = holders
        self._changes: list[tuple[float, int]] = []
        self._steps: list[tuple[float, int]] | None = None

    def take(self, amount: int, start: float, end: float) -> None:
        if start == NOW:
            self.used += amount
        else:
            self.is_reserved = True
            self._changes.append((start, amount))
        self._changes.append((end, -amount))
        self._steps = None

    def allows_now(self, quota: Quota, end: float) -> bool:
        spare = quota.limit - quota.amount
        if self.used > spare or not self.is_reserved:
            return self.used <= spare
        return all(used <= spare for time, used in self._use() if time < end)

    def opening(self, quota: Quota, start: float, seconds: float) -> float:
        """The first time from `start` at which the quota can be had for so long."""
        spare = quota.limit - quota.amount
        steps = self._use()
        for index, (time, used) in enumerate(steps):
            if time >= start + seconds:
                break
            if used > spare:
                start = max(start, steps[index + 1][0] if index + 1 < len(steps) else NEVER)
        return start

    def _use(self) -> list[tuple[float, int]]:
        if self._steps is None:
            use = {NOW: (used := self.used)}
            for time, change in sorted([*((end, -amount) for end, amount in self._holders.values()), *self._changes]):
                use[time] = used = used + change
            self._steps = list(use.items())
        return self._steps
