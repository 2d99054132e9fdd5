"""`order: bps`: facilities by their weights; in each, queue classes; in each, round robin by group and then by user.

A facility's balance counts only from when it last began to have jobs waiting. So it neither saves up while it is idle
nor owes anything for using what the others left, and yet wide and narrow jobs even out over time.
"""

import heapq
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator

from raccoon.model.job import Job
from raccoon.model.request import JobRequest
from raccoon.policy.ranking import Lanes, Place, by_branch, by_priority, in_turn, submission
from raccoon.policy.site import ROLES, Site
from raccoon.policy.usage import Meter

# A processor in use weighs as much as this much past use, so an imbalance is made good over about this long.
# Where every job is shorter, the longest time limit takes its place.
_HORIZON_SECONDS = 3600
# Balances that are closer than this are equal, so that brief jobs start in the order that was shown.
_TOLERANCE_SECONDS = 60
# As a half-life. Leads are bounded, so they need not fade, and fading would bias the split where jobs are long.
_LASTING_SECONDS = 1e15
_UNSPLIT = ROLES.index("special"), ROLES.index("outside")


class Split:
    def __init__(self, site: Site) -> None:
        self._site = site
        tops = site.top_shares()
        total = sum(tops.values()) or 1
        self._weights = {name: shares / total for name, shares in tops.items()} | {"": 1 / total}
        # By role and facility.
        self._meters: defaultdict[tuple[int, str], Meter] = defaultdict(lambda: Meter(_LASTING_SECONDS))
        self._waiting_counts: Counter[tuple[int, str]] = Counter()
        self._waiting: dict[str, tuple[int, str]] = {}
        # When a facility, a group or a user last had a job started, on a count of starts.
        self._turns: dict[tuple[object, ...], int] = {}
        self._starts = 0
        self._most_busy, self._longest_seconds = 0.0, 0

    def path_of(self, project: str, user: str) -> tuple[str, ...]:
        facility, group = (*self._site.project(project).facility, "", "")[:2]
        return facility, group, user

    def note_waiting(self, job_id: str, place: Place | None, now: float) -> None:
        """None for a job that is not ready to start."""
        earlier = self._waiting.pop(job_id, None)
        if place is not None:
            key = self._waiting[job_id] = place.role, place.path[0]
            if not self._waiting_counts[key]:
                self._set_balance(key, self._least_balance(place.role, now), now)
            self._waiting_counts[key] += 1
        if earlier is not None:
            self._waiting_counts[earlier] -= 1

    def _balance(self, key: tuple[int, str], now: float) -> float:
        return self._meters[key].read(now) / self._weights[key[1]]

    def _set_balance(self, key: tuple[int, str], balance: float, now: float) -> None:
        meter = self._meters[key]
        meter.add(now, balance * self._weights[key[1]] - meter.read(now))

    def _least_balance(self, role: int, now: float) -> float:
        """Of the facilities that have jobs waiting."""
        waiting = (key for key, count in self._waiting_counts.items() if count and key[0] == role)
        return min((self._balance(key, now) for key in waiting), default=0)

    def note_start(self, place: Place, request: JobRequest, now: float) -> None:
        self._starts += 1
        role, priority, (facility, group, user) = place
        for key in ((facility,), (facility, priority, group), (facility, priority, group, user), (priority, "", user)):
            self._turns[(role, *key)] = self._starts
        # Waiting for room sets a facility back by at most the whole machine for one time limit and one horizon.
        # Any more comes from jobs that could not start anyway, as under a cap, and must not be saved up.
        busy = request.processors + sum(meter.rate for meter in self._meters.values())
        self._most_busy = max(self._most_busy, busy)
        self._longest_seconds = max(self._longest_seconds, request.wall_seconds)
        seconds = self._longest_seconds + min(self._longest_seconds, _HORIZON_SECONDS)
        most = self._least_balance(role, now) + self._most_busy * seconds / self._weights[facility]
        if self._balance((role, facility), now) > most:
            self._set_balance((role, facility), most, now)

    def note_processors(self, place: Place, change: int, now: float) -> None:
        self._meters[place.role, place.path[0]].add(now, rate=change)

    def order(self, lanes: Lanes, now: float) -> Iterator[Job]:
        role = next(iter(lanes)).role
        if role in _UNSPLIT:
            return itertools.chain.from_iterable(map(self._by_user_alone, by_priority(lanes)))
        lines = {
            facility: [job for alike in by_priority(own) for job in self._round_robin(alike)]
            for facility, own in by_branch(lanes, 0).items()
        }
        return self._by_weight(role, lines, now)

    def _by_user_alone(self, lanes: Lanes) -> list[Job]:
        role, priority, _ = next(iter(lanes))
        users = by_branch(lanes, 2)
        names = sorted(users, key=lambda user: self._turns.get((role, priority, "", user), 0))
        return in_turn([list(heapq.merge(*users[user].values(), key=submission)) for user in names])

    def _round_robin(self, lanes: Lanes) -> list[Job]:
        """Whoever was served longest ago is next."""
        role, priority, (facility, _, _) = next(iter(lanes))
        turn, groups = self._turns.get, by_branch(lanes, 1)
        lines = []
        for group in sorted(groups, key=lambda group: turn((role, facility, priority, group), 0)):
            places = sorted(groups[group], key=lambda place: turn((role, facility, priority, *place.path[1:]), 0))
            lines.append(in_turn([lanes[place] for place in places]))
        return in_turn(lines)

    def _by_weight(self, role: int, lines: dict[str, list[Job]], now: float) -> Iterator[Job]:
        """The next job is always from the facility that would be furthest behind if all before it had started."""
        least, heap = self._least_balance(role, now), []
        for position, (facility, jobs) in enumerate(lines.items()):
            step = min(_HORIZON_SECONDS, self._longest_seconds or _HORIZON_SECONDS) / self._weights[facility]
            # Jobs whose start time has just come have not been noted as waiting.
            lead = self._balance((role, facility), now) - least if self._waiting_counts[role, facility] else 0
            score = lead - lead % _TOLERANCE_SECONDS + self._meters[role, facility].rate * step
            heap.append((score, self._turns.get((role, facility), 0), position, step, iter(jobs)))
        heapq.heapify(heap)
        turns = itertools.count(self._starts + 1)
        while len(heap) > 1:
            score, _, position, step, rest = heap[0]
            if (job := next(rest, None)) is None:
                heapq.heappop(heap)
                continue
            yield job
            heapq.heapreplace(heap, (score + job.request.processors * step, next(turns), position, step, rest))
        yield from heap[0][-1]

    def use_of(self, facility: str, now: float) -> float:
        return sum(
            meter.rate for (role, name), meter in self._meters.items() if name == facility and role not in _UNSPLIT
        )

    def reason(self, place: Place, now: float) -> str:
        facility, group, user = place.path
        if place.role in _UNSPLIT:
            return f"the turn of {user}"
        turn = f"the turn of {group}, then of {user}" if group else f"the turn of {user}"
        if not facility:
            return turn
        has = self.use_of(facility, now) / (sum(self.use_of(name, now) for name in self._weights) or 1)
        return f"{facility} has {has:.0%}, is due {self._weights[facility]:.0%}; {turn}"
