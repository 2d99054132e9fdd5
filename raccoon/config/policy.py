"""Settings that divide the machine among users, groups, projects and facilities."""

import re
from typing import Annotated, Literal

from pydantic import Field, PositiveInt

from raccoon.config.caps import Caps, Members, Priority
from raccoon.config.queues import QueueKeys, whole_seconds
from raccoon.config.values import WORD_PATTERN, FullPath, Seconds, Section, Variables, Word, from_text
from raccoon.model.errors import RaccoonError
from raccoon.policy import site

MAX_DEPTH = 100


def _parse_branch(text: str) -> str:
    words = text.split("/")
    if len(words) > MAX_DEPTH or not all(re.fullmatch(WORD_PATTERN, word) for word in words):
        raise RaccoonError(f"{text[:80]!r} is not a facility; join up to {MAX_DEPTH} words as in community/university")
    return text


Branch = Annotated[str, from_text(_parse_branch)]
Shares = Annotated[float, Field(ge=0.000001, le=1e12)]
Hours = Annotated[float, Field(ge=0, le=1e12)]


class User(Caps):
    priority: Priority | None = None
    """Added to the queue's priority."""
    max_time: Seconds | None = None
    """Takes the place of the queue's `max_time`."""
    max_processors: PositiveInt | None = None
    """Takes the place of the queue's `max_processors`."""
    in_queues: tuple[Word, ...] = ()
    """The queues in which `priority`, `max_time` and `max_processors` hold. Left out: all."""
    software: tuple[str, ...] = ()
    """Programs (names or paths, with wildcards) and counted resources that only those who list them may ask for."""
    project: Word | None = None
    """The project of jobs that name none."""
    environment: Variables = Field(default_factory=dict)
    """Variables that a job gets unless its submitter set them."""

    def grant(self) -> site.Grant:
        limits = whole_seconds(self.max_time), self.max_processors
        return site.Grant(self.priority, *limits, self.in_queues, self.software, self.project or "", self.caps())


class Group(User):
    per_user: Caps = Caps()
    """Caps on each member. The same keys directly under the group cap all its members together."""

    def grant(self) -> site.Grant:
        return super().grant()._replace(per_user=self.per_user.caps())


class Division(Section):
    hours_30d: Hours | None = None
    """Charged processor-hours in any 30 days, past which its jobs are flagged H1."""
    hours_90d: Hours | None = None
    """The same for 90 days, and H2."""
    cut_off: bool = False
    """Its jobs go to the standby queue."""

    def allocation(self) -> site.Allocation:
        return site.Allocation(self.hours_30d, self.hours_90d, self.cut_off)


class Project(Division):
    members: Members = ()
    """The users, and groups as `@name`, who may charge it. Left out: anyone who names it."""
    division: Word | None = None
    """The division whose allocation it also draws on."""
    facility: Branch | None = None
    """Its place among `facilities`, such as `community/university`."""
    shares: Shares = 1
    """Its weight beside the others in that place, under `order: fairshare`."""
    hold_queue: Word | None = None
    """Where its jobs go while it is flagged. Left out: the first queue with `role: hold`."""

    def policy(self) -> site.Project:
        branch = tuple(self.facility.split("/")) if self.facility else ()
        return site.Project(
            frozenset(self.members), self.division or "", branch, self.shares, self.hold_queue or "", self.allocation()
        )


class Filter(Section):
    program: FullPath | None = None
    """A program that is given each new or altered job as JSON, and accepts, changes or refuses it."""
    timeout: Seconds = Field(default=5, gt=0)
    """A filter that takes longer is killed, and has failed."""
    on_failure: Literal["refuse", "accept"] = "refuse"
    """What becomes of the job when the filter fails."""


class PolicyKeys(QueueKeys):
    order: Literal["balanced", "fifo", "bps", "fairshare"] = "balanced"
    """The order of waiting jobs. `balanced` lets short jobs go ahead, within bounds; `fifo` is arrival;
    `bps` splits the machine among facilities; `fairshare` follows a tree of shares."""
    half_life: Seconds = Field(default=14 * 86400, gt=0)
    """The time after which past use counts half, under `order: fairshare`."""
    per_user: Caps = Caps()
    """Caps on each user, unless the user's own entry or a group's `per_user` has that cap."""
    users: dict[str, User] = Field(default_factory=dict)
    """What particular users are given. It comes before what their groups are."""
    groups: dict[str, Group] = Field(default_factory=dict)
    """What the members of Unix groups are given. Of several groups, the most generous counts."""
    facilities: dict[Branch, Shares] = Field(default_factory=dict)
    """The tree of shares, as each branch's weight beside its siblings: `{csl: 50, csl/ccsm: 1}`."""
    divisions: dict[Word, Division] = Field(default_factory=dict)
    """Sets of projects with an allocation in common."""
    projects: dict[Word, Project] = Field(default_factory=dict)
    """What jobs are charged to, with `-A`. Left out: `-A` is only a label."""
    require_project: bool = False
    """Refuse the jobs of users who have no project."""
    filter: Filter = Filter()

    def site(self) -> site.Site:
        return site.Site(
            queues={name: queue.policy(name) for name, queue in self.queues.items()},
            default_queue=self.default_queue,
            order=self.order,
            half_life_seconds=self.half_life,
            per_user=self.per_user.caps(),
            users={name: user.grant() for name, user in self.users.items()},
            groups={name: group.grant() for name, group in self.groups.items()},
            facilities={tuple(branch.split("/")): shares for branch, shares in self.facilities.items()},
            divisions={name: division.allocation() for name, division in self.divisions.items()},
            projects={name: project.policy() for name, project in self.projects.items()},
            require_project=self.require_project,
        )
