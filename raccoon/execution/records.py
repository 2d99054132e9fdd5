"""What a node daemon keeps of a lease, and what it and the lease's shepherd tell each other.

A shepherd can be older than its node daemon, so a later release may add fields but never drop or rename one.
"""

import os
import socket
import time
from typing import NamedTuple

from raccoon.model.job import Usage
from raccoon.model.program import Program
from raccoon.model.reason import NO_REASON, Reason
from raccoon.protocol.leases import Ending, Lease, Orders, Phase, Result
from raccoon.protocol.ssh import CONNECTION_VARIABLE
from raccoon.system.processes import Key


def uptime() -> float:
    """Read the clock of leases. Setting the time does not move it, and it runs on while a workstation sleeps."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


class Login(NamedTuple):
    """An SSH connection that the PAM check let in."""

    pid: int  # of its sshd
    start_ticks: int
    uid: int
    connection: str  # the addresses and ports, which sshd puts in the environment of all that it starts

    @property
    def key(self) -> Key:
        return self.pid, self.start_ticks

    @property
    def variable(self) -> str:
        return f"{CONNECTION_VARIABLE}={self.connection}"


class Inherited(NamedTuple):
    """What a lease had before it had a shepherd, as one from format 1 does."""

    steps: tuple[Key, ...] = ()
    usage: Usage = Usage()
    links: tuple[str, ...] = ()  # symbolic links to the job's directory


class LeaseRecord(NamedTuple):
    """The spool's `lease` file."""

    lease: Lease
    boot_id: str
    granted_at: float  # by `uptime`
    phase: Phase
    orders: Orders | None  # the master's latest
    job: str = ""  # from the grant
    stop: Ending | None = None  # the first order or cause that ended it
    cores: tuple[int, ...] = ()
    needs_epilogue: bool = False
    drain: tuple[str, str] | None = None
    inherited: Inherited = Inherited()


class Control(NamedTuple):
    """All that a node daemon wants of a shepherd, which answers each one with its Status."""

    wall_seconds: float
    slack_seconds: float
    grace_seconds: float
    kill_seconds: float
    granted_at: float
    stop: Ending | None
    suspended: bool  # its clock stands still, as well as its processes
    frozen: bool
    reniced: bool
    cores: tuple[int, ...]
    has_logins: bool  # its user has logged in to this host
    logins: tuple[Login, ...]  # those that count as this job's
    # These are sent once on each connection.
    lease: Lease | None = None
    inherited: Inherited | None = None
    program: Program | None = None


class Status(NamedTuple):
    started_at: float | None = None  # on the clock as it now stands
    takes_steps: bool = False
    waits_for: Reason = NO_REASON
    ending: Ending | None = None
    cpu_seconds: float = 0
    result: Result | None = None


class ShepherdRequest(NamedTuple):
    """Asks the launcher for a shepherd. It carries the held lock of a spool entry, and its listening control socket."""

    directory: str
    lock: int
    control: int

    def send(self, channel: socket.socket) -> None:
        socket.send_fds(channel, [os.fsencode(self.directory)], [self.lock, self.control])

    @classmethod
    def receive(cls, channel: socket.socket) -> "ShepherdRequest | None":
        directory, descriptors, _, _ = socket.recv_fds(channel, 8192, 2)
        return cls(os.fsdecode(directory), *descriptors) if directory else None
