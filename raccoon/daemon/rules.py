"""Where features register what restricts and orders starts, so that both schedulers obey the same. Wiki thread only."""

from collections.abc import Callable, Iterable, Sequence

from raccoon.model.job import Job, Owner
from raccoon.model.request import JobRequest
from raccoon.model.rules import StartRules


class Rules(StartRules):
    def __init__(self) -> None:
        super().__init__()
        # Each returns the faults in a new or altered request, which is refused if there are any.
        self.request_checks: list[Callable[[Owner, JobRequest], Iterable[str]]] = []
        # The same, for caps on what waits. Also given the waiting jobs that the request is to replace.
        self.queued_checks: list[Callable[[Owner, JobRequest, Sequence[Job]], Iterable[str]]] = []
        self.on_change: list[Callable[[], None]] = []

    def changed(self) -> None:
        """Call when a rule's answers have changed for a cause other than a job or a node changing."""
        for listener in self.on_change:
            listener()
