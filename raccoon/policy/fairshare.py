"""`order: fairshare`: down a tree of facilities, projects and users, the sibling that has used least goes first."""

import itertools
from collections import defaultdict

from raccoon.model.job import Job
from raccoon.policy.ranking import Lanes, Place, by_branch, by_priority, in_turn
from raccoon.policy.site import Site
from raccoon.policy.usage import HOUR_SECONDS, Meter

Path = tuple[str, ...]


class Tree:
    def __init__(self, site: Site) -> None:
        self._site = site
        self._meters: defaultdict[Path, Meter] = defaultdict(lambda: Meter(site.half_life_seconds))
        self._shares = dict(site.facilities)
        self._shares |= {self.path_of(name, "")[:-1]: project.shares for name, project in site.projects.items()}

    def path_of(self, project: str, user: str) -> Path:
        """A label that is no project of the site's opens no share. The prefixes keep siblings' names apart."""
        entry = self._site.projects.get(project)
        return (*entry.facility, f"project {project}", f"user {user}") if entry else (f"user {user}",)

    def add(self, path: Path, now: float, value: float = 0, rate: float = 0) -> None:
        for depth in range(1, len(path) + 1):
            self._meters[path[:depth]].add(now, value, rate)

    def order(self, lanes: Lanes, now: float) -> list[Job]:
        return [job for alike in by_priority(lanes) for job in self._descend(alike, (), now)]

    def _descend(self, lanes: Lanes, path: Path, now: float) -> list[Job]:
        if len(lanes) == 1:
            return next(iter(lanes.values()))
        branches = by_branch(lanes, len(path))
        scores = {name: self._score((*path, name), now) for name in branches}
        jobs = []
        # Siblings that are level, as all are on a new machine, take turns.
        for _, names in itertools.groupby(sorted(branches, key=scores.__getitem__), scores.__getitem__):
            jobs += in_turn([self._descend(branches[name], (*path, name), now) for name in names])
        return jobs

    def _score(self, path: Path, now: float) -> tuple[float, float]:
        meter, shares = self._meters[path], self._shares.get(path, 1)
        return meter.read(now) / shares, meter.rate / shares

    def use_of(self, facility: str, now: float) -> float:
        return self._meters[facility,].read(now)

    def reason(self, place: Place, now: float) -> str:
        paths = (place.path[:depth] for depth in range(1, len(place.path) + 1))
        steps = (f"{path[-1].split(' ', 1)[-1]} {self._score(path, now)[0] / HOUR_SECONDS:,.3f}" for path in paths)
        return f"hours used for each share: {' > '.join(steps)}"
