"""Where features register what restricts and orders starts, so that both schedulers obey the same. Wiki thread only."""

from collections.abc import Callable, Iterable, Sequence

from raccoon.model.job import Job, Owner
from raccoon.model.request import JobRequest
from raccoon.model.rules import Closure, NodeLimit, Quota

# Waiting jobs and the time in; those jobs, best first, out.
Order = Callable[[Sequence[Job], float], Iterable[Job]]


class Rules:
    def __init__(self) -> None:
        self.quotas: list[Callable[[Job], Iterable[Quota]]] = []
        self.node_limits: list[Callable[[Owner, JobRequest], NodeLimit | None]] = []
        # Given the present time; returns what is in force or ahead.
        self.closures: list[Callable[[float], Iterable[Closure]]] = []
        # The site's policy. None leaves the order to the scheduler.
        self.order: Order | None = None
        # Each returns the faults in a new or altered request, which is refused if there are any.
        self.request_checks: list[Callable[[Owner, JobRequest], Iterable[str]]] = []
        self.on_change: list[Callable[[], None]] = []

    def changed(self) -> None:
        """Call when a rule's answers have changed for a cause other than a job or a node changing."""
        for listener in self.on_change:
            listener()
