"""A node's leases, from grant to clean. Runs on the node daemon's reactor, and needs no master.

A lease goes prologue, ready, ending, epilogue, clean, and its record stays until the master has no more use for it.
The processes of a local node descend from the job's shepherd, which counts, limits and times them.
"""

import contextlib
import json
import logging
import os
import pwd
import signal
from collections.abc import Callable, Collection, Mapping
from typing import Any

from twisted.internet.defer import Deferred
from twisted.internet.task import deferLater

from raccoon.model.lease import Action, Phase, Report, Terms
from raccoon.model.node_policy import NodePolicy
from raccoon.node import cores, members
from raccoon.node.hooks import HookRunner
from raccoon.node.lease import RECORD_SUFFIX, Lease, clock
from raccoon.node.members import Census, Login
from raccoon.system import processes

LOGINS_BEFORE_PRUNING = 8
_LAST_WORDS_SECONDS = 0.1
_LOGOUT_SECONDS = 1.0
_SAVE_DELAY_SECONDS, _LOCAL_SAVE_DELAY_SECONDS = 0.2, 2.0
_FREEZE_ROUNDS = 20
_RESTARTED = "{} was restarted while the job ran"
_SEVERITY = ("", Action.RENICE, Action.STOP, Action.REQUEUE, Action.KILL)
log = logging.getLogger(__name__)


class Keeper:
    def __init__(self, reactor: Any, folder: str, local: bool, hooks: HookRunner) -> None:
        self._reactor, self._folder, self._local, self._hooks = reactor, folder, local, hooks
        self.leases: dict[str, Lease] = {}
        self.policies: Mapping[str, NodePolicy] = {}
        self.claims: Mapping[str, str] = {}  # why each unavailable node is so
        self.logins: list[Login] = []  # dropped when their user has no job here
        self.orphans: set[str] = set()  # leases that the master has given up, until they are clean
        self.on_report: Callable[[Report], None] = lambda _: None
        self._cores = sorted(os.sched_getaffinity(0))
        self._unsaved: set[str] = set()

    def recover(self) -> None:
        for entry in os.scandir(self._folder):
            if entry.name.endswith(RECORD_SUFFIX):
                with open(entry.path, "rb") as file:
                    lease = Lease.load(self._folder, json.load(file))
                self.leases[lease.terms.id] = lease
        for lease in list(self.leases.values()):
            if lease.report.phase == Phase.PROLOGUE:
                Deferred.fromCoroutine(self._open(lease))
            elif lease.report.phase in (Phase.ENDING, Phase.EPILOGUE):
                Deferred.fromCoroutine(self._close(lease, lease.terms.grace_seconds))

    def grant(self, terms: Terms, files: Mapping[str, str]) -> None:
        """The job has not begun."""
        if terms.id in self.leases:
            self.amend(terms, restart_clock=True)
            return
        lease = self.leases[terms.id] = Lease(terms, self._folder)
        if refusal := self._refusal(terms) or self._deliver(lease, files):
            self.end(lease, Action.REFUSE, refusal)
        else:
            Deferred.fromCoroutine(self._open(lease))

    def _refusal(self, terms: Terms) -> str:
        if claimed := next((node for node in terms.cpus if node in self.claims), None):
            return f"{claimed} is not available: {self.claims[claimed]}"
        if self._local:
            return ""
        try:
            uid = pwd.getpwnam(terms.user).pw_uid
        except KeyError:
            return f"{_where(terms)} has no user {terms.user}"
        return "" if uid == terms.uid else f"{terms.user} has uid {uid} on {_where(terms)}, not {terms.uid}"

    def _deliver(self, lease: Lease, files: Mapping[str, str]) -> str:
        try:
            if files:
                lease.deliver(files)
        except OSError as error:
            return f"{_where(lease.terms)} cannot write the job's files in {self._folder}: {error.strerror}"
        return ""

    def amend(self, terms: Terms, restart_clock: bool = False) -> None:
        lease = self.leases.get(terms.id)
        if lease is None:
            lease = self.leases[terms.id] = Lease(terms, self._folder)
            if not self._local:
                self.end(lease, Action.LOSE, _RESTARTED.format(_where(terms)))
                return
            lease.report = lease.report._replace(phase=Phase.READY)
        resumes = lease.terms.suspended and not terms.suspended
        lease.amend(terms, restart_clock)
        if lease.is_live and lease.is_restrained:
            self._restrain(lease, repin=resumes)
        self._publish(lease)

    def release(self, lease_id: str) -> None:
        if (lease := self.leases.get(lease_id)) is None:
            # If the job failed, this is why.
            lost = Report(lease_id, Phase.CLEAN, Action.LOSE, _RESTARTED.format(next(iter(self.policies), "a node")))
            self.on_report(Report(lease_id, Phase.CLEAN) if self._local else lost)
        elif lease.is_live:
            self.end(lease)
        else:
            self.on_report(lease.report)

    def keep_only(self, lease_ids: Collection[str]) -> None:
        for lease_id in self.leases.keys() - lease_ids:
            self.forget(lease_id)

    def forget(self, lease_id: str) -> None:
        """What still runs is killed at once, because its job may be about to run elsewhere."""
        if (lease := self.leases.get(lease_id)) is None:
            return
        if lease.report.phase == Phase.CLEAN:
            self.leases.pop(lease_id).remove()
            return
        self.orphans.add(lease_id)
        lease.terms = lease.terms._replace(grace_seconds=0)
        self.end(lease)

    def end(self, lease: Lease, action: str = "", reason: str = "") -> None:
        if not lease.is_live:
            return
        lease.note(action, reason)
        if action:
            log.info("job %s: %s", lease.terms.job, reason)
        in_prologue = lease.report.phase == Phase.PROLOGUE and lease.had_prologue
        lease.report = lease.report._replace(phase=Phase.ENDING)
        if in_prologue:
            self._publish(lease)
        else:
            Deferred.fromCoroutine(self._close(lease, lease.terms.grace_seconds))

    async def _open(self, lease: Lease) -> None:
        lease.had_prologue = True
        fault = await self._run_hooks(lease, "prologue")
        if lease.is_live and not fault:
            self._enter_phase(lease, Phase.READY)
            return
        if fault:
            lease.note(Action.REFUSE, f"{fault[0]} refused it: {fault[1]}")
        lease.report = lease.report._replace(phase=Phase.ENDING)
        await self._close(lease, 0)

    async def _close(self, lease: Lease, grace_seconds: float) -> None:
        if self.has_processes(lease) or (self._local and lease.report.action):
            # Said before anything is killed, so that the cause reaches the master before its effect.
            self._enter_phase(lease, Phase.ENDING)
            await self._sweep(lease, grace_seconds)
            if not self._has_sibling(lease):
                self.logins = [login for login in self.logins if login.uid != lease.terms.uid]
        lease.report = lease.report._replace(phase=Phase.EPILOGUE)
        if lease.had_prologue:
            await self._run_hooks(lease, "epilogue")
        lease.remove_files()
        was_orphan = lease.terms.id in self.orphans
        self.orphans.discard(lease.terms.id)
        self._enter_phase(lease, Phase.CLEAN)
        if was_orphan:
            self.forget(lease.terms.id)

    async def _sweep(self, lease: Lease, grace_seconds: float) -> None:
        """End its processes, and then what carried them. Returns when all are gone."""
        started, was_warned, emptied_at = clock(), False, None
        while True:
            census = self.survey([lease])
            if left := members.living(lease.members):
                if clock() - started >= min(grace_seconds, lease.terms.grace_seconds):
                    processes.send(left, signal.SIGKILL)
                elif not was_warned:
                    processes.send(left, signal.SIGTERM)
                    members.thaw(left)
                was_warned = True
            else:
                emptied_at = emptied_at or clock()
                sshds = census.present(login.key for login in self._logins_for(lease))
                carriers = members.living([*census.present([*lease.steps, *lease.connections]), *census.below(sshds)])
                if not carriers and not members.living(sshds):
                    return
                # A step gets a moment to pass on its program's last words and its usage, and sshd longer, to log out.
                has_more_to_say = was_warned or bool(members.living(census.present(lease.steps)))
                if clock() - emptied_at >= _LAST_WORDS_SECONDS * has_more_to_say:
                    processes.send([p for p in carriers if members.uid_of(p.pid) == lease.terms.uid], signal.SIGKILL)
                if clock() - emptied_at >= _LOGOUT_SECONDS:
                    processes.send([*carriers, *sshds], signal.SIGKILL)
            await deferLater(self._reactor, min(0.005 + (clock() - started) / 5, 0.5), lambda: None)

    def add_login(self, login: Login) -> None:
        """A user keeps at least one, by which `has_processes` knows that something may have come in."""
        own = [other for other in self.logins if other.uid == login.uid]
        if len(own) >= LOGINS_BEFORE_PRUNING:
            self.logins = [other for other in self.logins if other.uid != login.uid] + members.logins_in_use(own)
        self.logins.append(login)

    def _logins_for(self, lease: Lease) -> list[Login]:
        """While its user has another job here, there is no telling which a login is for."""
        logins = [login for login in self.logins if login.uid == lease.terms.uid]
        return logins if logins and not self._has_sibling(lease) else []

    def _has_sibling(self, lease: Lease) -> bool:
        """Whether another job of its user may have processes here, as one that is ending still does."""
        others = (other for other in self.leases.values() if other is not lease and other.terms.uid == lease.terms.uid)
        return any(other.report.phase in (Phase.READY, Phase.ENDING) for other in others)

    def has_processes(self, lease: Lease) -> bool:
        """Whether any can have come in."""
        return lease.is_used or any(login.uid == lease.terms.uid for login in self.logins)

    async def _run_hooks(self, lease: Lease, kind: str) -> tuple[str, str] | None:
        terms = lease.terms
        for node in terms.cpus:
            programs = self.policies.get(node, NodePolicy()).hooks
            if program := getattr(programs, kind):
                self.save(lease)
                variables = {"RACCOON_JOB_ID": terms.job, "RACCOON_USER": terms.user, "RACCOON_NODE": node}
                if fault := await self._hooks.run(kind, program, programs.timeout_seconds, variables):
                    log.warning("%s: job %s: %s", node, terms.job, fault)
                    lease.report = lease.report._replace(drain=lease.report.drain or (node, fault))
                    if kind == "prologue":
                        return node, fault
        return None

    def leases_of(self, uid: int) -> list[Lease]:
        return [lease for lease in self.leases.values() if lease.terms.uid == uid and lease.report.phase == Phase.READY]

    def survey(self, leases: Collection[Lease]) -> Census:
        """Find and measure these leases' processes, and end those that are over a limit."""
        census = Census()
        for lease in leases:
            lease.look(census, self._logins_for(lease))
            if not self._local and (breach := lease.measure(census)):
                self.end(lease, Action.LIMIT, f"on {_where(lease.terms)}, {breach}")
        return census

    def patrol(self, leases: Collection[Lease]) -> None:
        before = {lease.terms.id: lease.report for lease in leases}
        self.survey(leases)
        for lease in leases:
            if lease.is_live and lease.is_restrained:
                lease.restrain()
            if not lease.is_live or lease.report == before[lease.terms.id]:
                continue
            if lease.terms.cpu_seconds:
                # The master adds up the nodes' CPU time, for a limit that none reaches alone.
                self._publish(lease)
            else:
                self.save_soon(lease)

    def end_expired(self) -> None:
        for lease in [lease for lease in self.leases.values() if lease.is_live and lease.has_expired]:
            # Its term included the grace, and after it the master may run the job elsewhere.
            lease.terms = lease.terms._replace(grace_seconds=0)
            self.end(lease, Action.LOSE, f"its lease on {_where(lease.terms)} expired")

    def follow_claims(self) -> None:
        """Do to each job what its nodes' settings ask for while their owner has a claim, and undo it afterwards."""
        for lease in [lease for lease in self.leases.values() if lease.report.phase == Phase.READY]:
            action = reason = ""
            for node in lease.terms.cpus:
                availability = self.policies[node].availability if node in self.claims else None
                if availability is not None and _SEVERITY.index(availability.action) > _SEVERITY.index(action):
                    action, reason = availability.action, f"{node} is not available: {self.claims[node]}"
            if action in (Action.KILL, Action.REQUEUE):
                self.end(lease, action, reason)
            elif (action, reason) != (lease.report.action, lease.report.reason):
                lease.note(action, reason)
                self._restrain(lease)
                self._publish(lease)

    def _restrain(self, lease: Lease, repin: bool = False) -> None:
        # Again and again, to catch what was forked meanwhile.
        for _ in range(_FREEZE_ROUNDS):
            self.survey([lease])
            if repin and (had := lease.cores) and had != self.assign_cores(lease):
                members.pin(lease.members, lease.cores)
            if not lease.is_live or not lease.restrain():
                return

    def assign_cores(self, lease: Lease) -> list[int]:
        """None are assigned where the settings claim more processors than the machine has."""
        if sum(policy.cpus or len(self._cores) for policy in self.policies.values()) <= len(self._cores):
            others = (other for other in self.leases.values() if other is not lease and other.is_live)
            taken = [core for other in others if not other.terms.suspended for core in other.cores]
            lease.cores = cores.choose(self._cores, taken, sum(lease.terms.cpus.values()), lease.cores)
        return lease.cores

    def _enter_phase(self, lease: Lease, phase: Phase) -> None:
        lease.report = lease.report._replace(phase=phase)
        self._publish(lease)

    def _publish(self, lease: Lease) -> None:
        # The master makes up for a local lease that a crash loses, and most are gone before they are written.
        if self._local:
            self.save_soon(lease)
        else:
            self.save(lease)
        self.on_report(lease.report)

    def save(self, lease: Lease) -> None:
        try:
            lease.save()
        except OSError as error:
            log.error("job %s: cannot save its lease, so a restart would lose it: %s", lease.terms.job, error.strerror)

    def save_soon(self, lease: Lease) -> None:
        if not self._unsaved:
            self._reactor.callLater(_LOCAL_SAVE_DELAY_SECONDS if self._local else _SAVE_DELAY_SECONDS, self.flush)
        self._unsaved.add(lease.terms.id)

    def flush(self) -> None:
        while self._unsaved:
            with contextlib.suppress(KeyError):
                self.save(self.leases[self._unsaved.pop()])


def _where(terms: Terms) -> str:
    return next(iter(terms.cpus))
