"""The three shapes that every restriction on starting a job takes, so that a scheduler needs to know no others."""

from collections.abc import Callable, Iterable, Sequence
from typing import Literal, NamedTuple

from raccoon.model.job import Job, Owner
from raccoon.model.reason import Code
from raccoon.model.request import JobRequest


class Quota(NamedTuple):
    """A job's claim on something counted: a licence, an array's running tasks, a user's processors."""

    key: str  # jobs with the same key draw on the same pool
    amount: int
    limit: int
    label: str  # completes "waits for ...", as in "one of the 4 matlab licences"
    code: Code = Code.LIMIT  # the reason code of a job that waits for it


class NodeLimit(NamedTuple):
    """The only nodes that a job may use. Providers reuse one value for like jobs, so that planners can cache."""

    nodes: frozenset[str]
    label: str  # completes "only nodes ...", as in "of queue debug"


class Closure(NamedTuple):
    """A time in which nodes take no jobs, except those of the named users and projects."""

    nodes: frozenset[str]
    start: float
    end: float
    label: str
    users: frozenset[str] = frozenset()
    projects: frozenset[str] = frozenset()

    def admits(self, job: Job) -> bool:
        return job.owner.user in self.users or job.request.project in self.projects


# Waiting jobs and the time in; those jobs, best first, out. Of a long run of equal jobs it is given only the first
# ones, in the order submitted, and it must keep them so.
Order = Callable[[Sequence[Job], float], Iterable[Job]]
Displacement = Literal["suspend", "requeue"]
# A waiting job and an active one in; how the first may displace the second, if at all, out. Of the waiting job it
# may look only at the queue and the project.
Preemption = Callable[[Job, Job], Displacement | None]


class StartRules:
    """What restricts and orders starts, in the daemon and in a simulation alike.

    Waiting jobs are judged by kind, so a rule may look at a job's owner, its array and what it asks for, but not at its
    name, paths, mail or dependencies. A suspended job keeps its quotas.
    """

    def __init__(self) -> None:
        self.quotas: list[Callable[[Job], Iterable[Quota]]] = []
        self.node_limits: list[Callable[[Owner, JobRequest], NodeLimit | None]] = []
        # Given the present time; returns what is in force or ahead.
        self.closures: list[Callable[[float], Iterable[Closure]]] = []
        # The site's policy. None leaves the order to the scheduler.
        self.order: Order | None = None
        self.preemption: Preemption | None = None
        # Whether a deferred -R y job may be planned ahead of the order.
        self.may_book: Callable[[Job], bool] = lambda job: True

    def quotas_of(self, job: Job) -> list[Quota]:
        return [quota for provider in self.quotas for quota in provider(job)]

    def limits_of(self, owner: Owner, request: JobRequest) -> tuple[NodeLimit, ...]:
        return tuple([limit for provider in self.node_limits if (limit := provider(owner, request)) is not None])

    def closures_at(self, now: float) -> tuple[Closure, ...]:
        return tuple([closure for provider in self.closures for closure in provider(now) if closure.end > now])
