"""Projects' and divisions' use over rolling windows, and the flags that follow from it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from raccoon.model.request import JobRequest
from raccoon.policy.site import ROLES, Allocation, Role, Site
from raccoon.policy.usage import HOUR_SECONDS, Charge

CUT_OFF = "cut-off"
WINDOWS = (("H1", 30), ("H2", 90))  # in the order of an allocation's thresholds
_DAY_SECONDS = 86400


class Standing(NamedTuple):
    """Of a project that is flagged."""

    flags: tuple[str, ...]
    cause: str

    @property
    def role(self) -> Role:
        return "standby" if CUT_OFF in self.flags else "hold"


class Account(NamedTuple):
    kind: str  # "project" or "division"
    name: str
    allocation: Allocation
    projects: Sequence[str]


class Window(NamedTuple):
    days: int
    used_hours: float
    limit_hours: float | None
    flag: str | None
    clears_at: float | None  # if nothing more is used; a limit of zero clears too, once all use has aged out


def role_of(site: Site, standing: Standing | None, queue: str) -> Role:
    """A flag never raises a job, and leaves those of the special queue alone."""
    role = site.queue(queue).role
    return role if standing is None or role == "special" else max(role, standing.role, key=ROLES.index)


def destination(site: Site, standing: Standing | None, request: JobRequest) -> str:
    """The queue to which a flag moves a waiting job, if it does and the site has one."""
    role = role_of(site, standing, request.queue)
    if role == site.queue(request.queue).role:
        return ""
    return (role == "hold" and site.project(request.project).hold_queue) or site.first_queue(role)


def first_hour(now: float, days: int = WINDOWS[-1][1]) -> int:
    """The oldest hour that still counts."""
    return int(now // HOUR_SECONDS) - 24 * days


def accounts_of(site: Site) -> Iterator[Account]:
    members = defaultdict(list)
    for name, project in site.projects.items():
        members[project.division].append(name)
        yield Account("project", name, project.allocation, [name])
    for name, allocation in site.divisions.items():
        yield Account("division", name, allocation, members[name])


class Books:
    """The charges of finished runs. Those of running jobs are handed to each question."""

    def __init__(self, rows: Iterable[tuple[str, int, float]] = ()) -> None:
        self._hours: defaultdict[str, defaultdict[int, float]] = defaultdict(lambda: defaultdict(float))
        self._totals: dict[str, tuple[int, dict[int, float]]] = {}
        for project, hour, seconds in rows:
            self._hours[project][hour] = seconds

    def add(self, charge: Charge) -> None:
        for hour, seconds in charge.by_hour():
            self._hours[charge.project][hour] += seconds
        self._totals.pop(charge.project, None)

    def _finished_seconds(self, project: str, days: int, now: float) -> float:
        oldest, cached = first_hour(now), self._totals.get(project)
        if cached is None or cached[0] != oldest:
            hours = self._hours[project]
            for hour in [hour for hour in hours if hour < oldest]:
                del hours[hour]
            firsts = {span: first_hour(now, span) for _, span in WINDOWS}
            totals = {span: sum(use for hour, use in hours.items() if hour >= first) for span, first in firsts.items()}
            cached = self._totals[project] = oldest, totals
        return cached[1][days]

    def windows(self, account: Account, running: dict[str, list[Charge]], now: float) -> Iterator[Window]:
        charges = [charge for project in account.projects for charge in running.get(project, ())]
        for (flag, days), limit in zip(WINDOWS, account.allocation[:2], strict=True):
            seconds = sum(self._finished_seconds(project, days, now) for project in account.projects)
            seconds += sum(charge.rate * min(charge.seconds, days * _DAY_SECONDS) for charge in charges)
            is_over = limit is not None and seconds > limit * HOUR_SECONDS
            yield Window(days, seconds / HOUR_SECONDS, limit, flag if is_over else None, None)

    def forecast(self, account: Account, running: dict[str, list[Charge]], now: float) -> Iterator[Window]:
        """The windows, with the time at which each flag clears."""
        for window in self.windows(account, running, now):
            if window.flag is None or window.limit_hours is None:
                yield window
                continue
            uses = [use for project in account.projects for use in self._hours[project].items()]
            uses += (use for name in account.projects for charge in running.get(name, ()) for use in charge.by_hour())
            # From the newest back: the hour that takes the sum over the limit is the last that has to age out.
            room, last = window.limit_hours * HOUR_SECONDS, first_hour(now, window.days)
            for hour, seconds in sorted(uses, reverse=True):
                if (room := room - seconds) < 0:
                    last = max(last, hour)
                    break
            yield window._replace(clears_at=(last + 1) * HOUR_SECONDS + window.days * _DAY_SECONDS)

    def standings(
        self, accounts: Iterable[Account], running: dict[str, list[Charge]], now: float
    ) -> dict[str, Standing]:
        causes: defaultdict[str, dict[str, str]] = defaultdict(dict)
        for account in accounts:
            who = f"{account.kind} {account.name}"
            found = {
                window.flag: f"{who} is over its {window.days}-day allocation ({window.flag})"
                for window in self.windows(account, running, now)
                if window.flag
            }
            if account.allocation.cut_off:
                found[CUT_OFF] = f"{who} is cut off"
            for project in account.projects if found else ():
                causes[project] = found | causes[project]
        # The gravest flag sorts last.
        return {project: Standing(tuple(sorted(found)), found[max(found)]) for project, found in causes.items()}
