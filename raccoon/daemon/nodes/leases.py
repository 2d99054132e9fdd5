"""Keeping a job's nodes in step with it. The reconciler calls each method as often as it likes, on the wiki thread."""

from collections.abc import Callable

from raccoon.daemon.core import Core
from raccoon.model.job import Job, Usage


class Leases:
    def __init__(self, core: Core, on_progress: Callable[[str], None]) -> None:
        """`on_progress` takes the id of a job for which `prepare` or `release` has a new answer."""

    def prepare(self, job: Job) -> bool:
        """Whether every node of a starting job is ready for it."""
        return True

    def direct(self, job: Job) -> None:
        """Pass on a live job's suspension, order to stop and time limit."""

    def release(self, job: Job) -> Usage | None:
        """What a job in cleanup used on its nodes, once they have all confirmed that they are clean."""
        return Usage()
