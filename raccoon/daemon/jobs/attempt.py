"""What the master knows of one attempt at a job, beyond the job itself. Belongs to the wiki thread.

None of it is stored: what the hosts should be told follows from the job, and they repeat their reports whenever a link
is made.
"""

from collections.abc import Sequence
from typing import NamedTuple

from raccoon.daemon.nodes.link import Link
from raccoon.model.job import Job, Share
from raccoon.model.reason import NO_REASON, Reason
from raccoon.protocol.leases import Ending, Orders, Phase, Report


def lease_id(job: Job) -> str:
    return f"{job.id}.{job.attempt}"


class HostLease:
    """The attempt's lease with one node daemon."""

    def __init__(self, link: Link, may_have_lease: bool) -> None:
        self.link = link
        self.shares: list[Share] = []
        self.may_have_lease = may_have_lease
        self.report: Report | None = None
        self.reported_at = 0.0  # on the wall clock
        self.report_is_fresh = False  # it answered a hello, so it was not held up on the way
        self.was_granted = may_have_lease  # on any connection, so that it has to be told to forget
        self.stop_sent_at: float | None = None  # when it was first told to stop since it was last silent
        self.has_drained = False  # its report's `drain` has been acted on
        # What it was sent on the present connection.
        self.sent: Orders | None = None
        self.sent_program = False
        # The reconciler works these out before each step.
        self.given_up: Reason = NO_REASON  # why the job no longer waits for this host
        self.may_still_run = False  # though it was given up

    @property
    def nodes(self) -> list[str]:
        return [share.node for share in self.shares]

    @property
    def is_clean(self) -> bool:
        return not self.may_have_lease or (self.report is not None and self.report.phase is Phase.CLEAN)

    @property
    def ending(self) -> Ending | None:
        """How the host ended the job of its own accord, if it did."""
        ending = self.report and self.report.ending
        return ending if ending and not ending.ordered else None

    def forget_connection(self) -> None:
        self.sent, self.sent_program = None, False


class FailedStart(NamedTuple):
    """Why an attempt could not start, and on which host, if one was the cause."""

    reason: Reason
    nodes: Sequence[str] = ()
    real_node: str = ""  # empty for the master's host

    @classmethod
    def on(cls, host: HostLease, reason: Reason) -> "FailedStart":
        return cls(reason, host.nodes, "" if host.link.is_local else host.link.name)


class AttemptState:
    def __init__(self, job: Job, batch: HostLease, hosts: Sequence[HostLease], start_by: float) -> None:
        self.lease_id, self.submitted_at = lease_id(job), job.submitted_at
        self.batch, self.hosts = batch, hosts
        self.start_by = start_by  # on the monotonic clock
        self.is_overdue = False  # its start is
        self.displaced: Reason = NO_REASON  # why it must give its nodes back before it starts
        self.unsaved_stop: Ending | None = None  # a cancel that a full disk has yet to take
        self.failed_start: FailedStart | None = None

    @property
    def others(self) -> list[HostLease]:
        return [host for host in self.hosts if host is not self.batch]

    def host_at(self, link: Link) -> HostLease | None:
        return next((host for host in self.hosts if host.link is link), None)
