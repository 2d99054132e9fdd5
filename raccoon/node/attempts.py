"""The attempts on this host, and what they share: cores, logins, hooks and owners' claims. Runs on the reactor."""

import logging
import os
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping
from typing import Any

from raccoon.execution import format1
from raccoon.execution.records import LeaseRecord, Login, uptime
from raccoon.execution.spool import DamagedFileError, Entry, Spool
from raccoon.model.node_policy import NodePolicy, OwnerAction
from raccoon.model.program import Program
from raccoon.model.reason import Code, Reason
from raccoon.model.states import State
from raccoon.node.attempt import Attempt, OwnerClaim
from raccoon.node.directories import JobDirectories
from raccoon.node.hooks import HookRunner
from raccoon.node.launcher import LauncherClient
from raccoon.protocol.leases import Ending, Grant, Lease, Orders, Phase, Report
from raccoon.system import processes

_SEVERITY = [None, *OwnerAction]
log = logging.getLogger(__name__)


class Attempts:
    def __init__(
        self,
        clock: Any,
        spool: Spool,
        node: str,
        launcher: LauncherClient,
        directories: JobDirectories,
        hooks: HookRunner,
    ) -> None:
        """`node` is this host's name, or empty for the master's."""
        self.clock, self.launcher = clock, launcher
        self._spool, self._node, self._directories, self._hooks = spool, node, directories, hooks
        self.by_id: dict[str, Attempt] = {}
        self.policies: Mapping[str, NodePolicy] = {}
        self.scratch = ""  # the setting
        self.unavailable: Mapping[str, str] = {}  # by node: why its owner has a claim on it
        self.logins: list[Login] = []  # until their user's last job here ends
        self.on_report: Callable[[Report], None] = lambda _: None
        self._cores = sorted(os.sched_getaffinity(0))

    def recover(self) -> None:
        """Take up the attempts that an earlier daemon left in the spool."""
        self.by_id = {entry.id: Attempt(self, entry, self._recovered(entry)) for entry in self._spool.entries()}
        for attempt in list(self.by_id.values()):
            attempt.start(None)

    def _recovered(self, entry: Entry) -> LeaseRecord:
        try:
            record = (
                entry.load()
                if os.path.lexists(entry.lease_file)
                else format1.record_from_spec(entry.directory, self._node)
            )
        except DamagedFileError as error:
            log.error("lease %s: %s", entry.id, error)
            lease = self._directories.stand_in_lease(entry, self._node, self.scratch)
            reason = Reason(Code.DAMAGED_FILE, f"on {lease.host}, {error}")
            return LeaseRecord(lease, processes.boot_id(), 0, Phase.READY, None, stop=Ending(State.LOST, reason))
        if entry.is_claimed():
            # The claim is synced, and the lease is not.
            record = record._replace(phase=Phase.READY)
        restarted = Reason(Code.NODE_RESTARTED, f"{record.lease.host} was restarted while the job ran")
        if record.boot_id != processes.boot_id():
            return record._replace(stop=record.stop or Ending(State.LOST, restarted), needs_epilogue=False)
        if record.phase is Phase.PREPARING:
            # Its files came with the grant, and may not all have been written.
            reason = restarted._replace(text=f"the node daemon on {record.lease.host} was restarted")
            return record._replace(stop=record.stop or Ending(State.QUEUED, reason))
        return record

    def obey(self, lease_id: str, orders: Orders, grant: Grant | None, program: Program | None) -> None:
        """Bring an attempt in line with the master's orders. Without a grant, an unknown lease stays unknown."""
        attempt = self.by_id.get(lease_id)
        if attempt is None:
            if grant is not None:
                self._begin(grant, orders)
            return
        try:
            record = attempt.record
            resumes = bool(attempt.orders.suspended_by) and not orders.suspended_by
            attempt.update(
                orders=orders,
                stop=record.stop or orders.stop,
                # The master grants it again only while the job has yet to start, so its term starts again.
                granted_at=record.granted_at if grant is None else uptime(),
                cores=self._choose_cores(record.lease, had=record.cores) if resumes else record.cores,
            )
            if program is not None:
                attempt.run(program)
            if record.orders is not None and orders.wall_seconds != record.orders.wall_seconds:
                self.on_report(attempt.report())
        except Exception as error:
            attempt.fail(error)

    def _begin(self, grant: Grant, orders: Orders) -> None:
        lease, stop = grant.lease, None
        if claim := next((self._claim_text(node) for node in lease.cpus if node in self.unavailable), None):
            stop = Ending(State.QUEUED, Reason(Code.NODE_OWNER, claim))
        record = LeaseRecord(
            lease, processes.boot_id(), uptime(), Phase.PREPARING, orders, grant.job, stop, self._choose_cores(lease)
        )
        attempt = self.by_id[lease.id] = Attempt(self, self._spool.entry(lease.id), record)
        attempt.start(grant)

    def forget(self, lease_id: str, ending: Ending) -> None:
        """Remove a lease whose job's end the master has committed. If it is not clean, that is seen to first."""
        attempt = self.by_id.get(lease_id)
        if attempt is None:
            self.on_report(Report(lease_id, Phase.CLEAN))
        elif attempt.record.phase is Phase.CLEAN:
            self.by_id.pop(lease_id).entry.remove()
        else:
            attempt.abandon(ending)

    def _choose_cores(self, lease: Lease, had: Collection[int] = ()) -> tuple[int, ...]:
        """Pick the least used cores, or none where the settings claim more processors than the machine has."""
        if sum(policy.cpus or len(self._cores) for policy in self.policies.values()) > len(self._cores):
            return ()
        others = (other for other in self.by_id.values() if other.lease.id != lease.id and not other.is_empty)
        uses = Counter(core for other in others if not other.orders.suspended_by for core in other.record.cores)
        best_first = sorted(self._cores, key=lambda core: (uses[core], core not in had))
        return tuple(sorted(best_first[: sum(lease.cpus.values())]))

    def ready_for(self, uid: int) -> list[Attempt]:
        """List a user's attempts that may have processes here, oldest first."""
        return [one for one in self.by_id.values() if one.lease.uid == uid and one.record.phase is Phase.READY]

    def on_change(self, attempt: Attempt) -> None:
        self.on_report(attempt.report())
        if attempt.record.phase is Phase.CLEAN:
            if attempt.ended_logins:
                self.logins = [login for login in self.logins if login not in attempt.ended_logins]
            if attempt.is_abandoned:
                self.by_id.pop(attempt.lease.id).entry.remove()
        if self._logins_of_user(attempt.lease.uid):
            self.follow_logins(attempt.lease.uid)

    def _logins_of_user(self, uid: int) -> tuple[Login, ...]:
        return tuple(login for login in self.logins if login.uid == uid)

    def follow_logins(self, uid: int) -> None:
        for attempt in self.ready_for(uid):
            attempt.send_control()

    def logins_of(self, attempt: Attempt) -> tuple[bool, tuple[Login, ...]]:
        if not (logins := self._logins_of_user(attempt.lease.uid)):
            return False, ()
        # While the user has another job here, there is no telling which a login is for.
        return True, () if any(self._siblings(attempt)) else logins

    def last_logins(self, attempt: Attempt) -> tuple[Login, ...]:
        logins = self._logins_of_user(attempt.lease.uid)
        return logins if logins and all(other.is_empty for other in self._siblings(attempt)) else ()

    def _siblings(self, attempt: Attempt) -> Iterable[Attempt]:
        for other in self.by_id.values():
            if other is not attempt and other.lease.uid == attempt.lease.uid and other.record.phase is Phase.READY:
                yield other

    def follow_owners(self, unavailable: Mapping[str, str]) -> None:
        """Do to each job what its nodes' settings ask for while their owners have a claim, and undo it afterwards."""
        ready = [attempt for attempt in self.by_id.values() if attempt.record.phase is Phase.READY]
        before = [self.owner_claim(attempt.lease) for attempt in ready]
        self.unavailable = unavailable
        for attempt, earlier in zip(ready, before, strict=True):
            claim = self.owner_claim(attempt.lease)
            if claim.action is OwnerAction.REQUEUE and not attempt.lease.interactive:
                attempt.stop(Ending(State.QUEUED, Reason(Code.NODE_OWNER, f"it was requeued, since {claim.reason}")))
            elif claim.action in (OwnerAction.KILL, OwnerAction.REQUEUE):
                attempt.stop(Ending(State.FAILED, Reason(Code.NODE_OWNER, f"it was killed, since {claim.reason}")))
            else:
                attempt.send_control()
                if claim.action is not None or earlier.action is not None:
                    self.on_report(attempt.report())

    def owner_claim(self, lease: Lease) -> OwnerClaim:
        worst = OwnerClaim()
        for node in lease.cpus.keys() & self.unavailable.keys():
            availability = self.policies.get(node, NodePolicy()).availability
            if availability is not None and _SEVERITY.index(availability.action) > _SEVERITY.index(worst.action):
                worst = OwnerClaim(availability.action, self._claim_text(node))
        return worst

    def _claim_text(self, node: str) -> str:
        return f"{node} is not available: {self.unavailable[node]}"

    def make_directories(self, grant: Grant) -> Awaitable[Lease]:
        return self._directories.make(grant)

    def remove_directories(self, record: LeaseRecord) -> Awaitable[None]:
        return self._directories.remove(record)

    def has_hook(self, kind: str, lease: Lease) -> bool:
        return any(getattr(self.policies.get(node, NodePolicy()).hooks, kind) for node in lease.cpus)

    async def run_hook(self, kind: str, lease: Lease) -> tuple[str, str] | None:
        first_failure = None
        for node in lease.cpus:
            programs = self.policies.get(node, NodePolicy()).hooks
            if program := getattr(programs, kind):
                variables = {"RACCOON_JOB_ID": lease.job_id, "RACCOON_USER": lease.user, "RACCOON_NODE": node}
                if failure := await self._hooks.run(kind, [program], programs.timeout_seconds, variables):
                    log.warning("%s: job %s: %s", node, lease.job_id, failure)
                    first_failure = first_failure or (node, failure)
                    if kind == "prologue":
                        break
        return first_failure
