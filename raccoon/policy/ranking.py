"""What the orders have in common: a job's place, and taking turns."""

import itertools
from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import NamedTuple, Protocol

from raccoon.model.job import Job

submission = attrgetter("number", "task")


class Place(NamedTuple):
    """All that an order needs to know of a job. One user's jobs with the same place start as they were submitted."""

    role: int  # an index into ROLES
    priority: int
    path: tuple[str, ...]  # its branch, as the order divides the machine; the user comes last


# Each place's jobs in the order submitted, and the places in the order of their first jobs.
Lanes = dict[Place, list[Job]]


class Ranking(Protocol):
    def path_of(self, project: str, user: str) -> tuple[str, ...]: ...

    def order(self, lanes: Lanes, now: float) -> Iterable[Job]:
        """The lanes are all of one role."""

    def reason(self, place: Place, now: float) -> str: ...


def by_priority(lanes: Lanes) -> list[Lanes]:
    """The highest first."""
    classes: dict[int, Lanes] = {}
    for place, jobs in lanes.items():
        classes.setdefault(place.priority, {})[place] = jobs
    return [classes[priority] for priority in sorted(classes, reverse=True)]


def by_branch(lanes: Lanes, depth: int) -> dict[str, Lanes]:
    branches: dict[str, Lanes] = {}
    for place, jobs in lanes.items():
        branches.setdefault(place.path[depth], {})[place] = jobs
    return branches


def in_turn(lines: Sequence[list[Job]]) -> list[Job]:
    """One from each line, round and round."""
    jobs: list[Job] = []
    done = 0
    # In stretches over which no line runs out, so that one long line beside many short ones costs only its length.
    while len(lines) > 1:
        shortest = min(map(len, lines))
        jobs += itertools.chain.from_iterable(zip(*[line[done:shortest] for line in lines], strict=True))
        lines, done = [line for line in lines if len(line) > shortest], shortest
    return jobs + lines[0][done:] if lines else jobs
