"""The three shapes that every restriction on starting a job takes, so that a scheduler needs to know no others."""

from typing import NamedTuple


class Quota(NamedTuple):
    """A job's claim on something counted: a licence, an array's running tasks, a user's processors."""

    key: str  # jobs with the same key draw on the same pool
    amount: int
    limit: int
    label: str  # completes "waits for ...", as in "one of the 4 matlab licences"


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
