"""A job's processes on one host, behind one interface. Only the job's shepherd uses it."""

import resource
from collections.abc import Collection, Iterable
from typing import Protocol

from raccoon.execution.records import Login
from raccoon.model.job import Usage
from raccoon.model.reason import Reason
from raccoon.system.processes import Key, Process


class Container(Protocol):
    """Holds the job's processes. Their helpers, which are steps and sshd, are neither counted nor signalled."""

    def enter(self) -> None:
        """Put the calling child of the shepherd inside, before it becomes the user."""

    def attach(self, step: Process) -> None:
        """Take in everything that this step starts from now on."""

    def detach(self, step: Process, peak_memory_bytes: int) -> None:
        """Count what a step used, now that it has nothing left to look after."""

    def leave_out(self, helper: Process) -> None:
        """Never take this process for one of the job's."""

    def follow_logins(self, has_logins: bool, logins: Collection[Login]) -> None:
        """Take in what these logins start and, if there are any logins at all, whatever carries the job's tag."""

    def recover(self, known: Iterable[Key]) -> None:
        """Take in what a dead shepherd left, starting from the processes that it noted."""

    def add_reaped(self, usage: resource.struct_rusage) -> None:
        """Count a child that the shepherd has waited for."""

    def sample(self) -> Reason:
        """Bring the usage up to date. Returns the limit that the job has reached, if any."""

    def usage(self) -> Usage: ...

    def freeze(self) -> None: ...

    def thaw(self) -> None: ...

    def renice(self, is_lowered: bool) -> None:
        """Give every thread the lowest priority, or the one that it had before."""

    def pin(self, cores: Collection[int]) -> None: ...

    def signal(self, *numbers: int) -> None: ...

    def kill(self) -> None: ...

    def members(self) -> list[Process]:
        """List the processes that are alive. The container is empty if there are none."""
