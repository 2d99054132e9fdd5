"""One attempt at a job on this host, from the grant of its lease until it is clean. Runs on the reactor.

It needs no master. Whatever goes wrong ends this attempt with its cause, and touches no other.
"""

import logging
import os
import signal
import time
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple, Protocol

from twisted.internet.defer import Deferred
from twisted.internet.task import deferLater

from raccoon.execution.program import is_shortage, shortage_reason
from raccoon.execution.records import Control, LeaseRecord, Login, Status, uptime
from raccoon.execution.spool import DamagedFileError, Entry
from raccoon.model.errors import RaccoonError
from raccoon.model.node_policy import OwnerAction
from raccoon.model.program import Program
from raccoon.model.reason import NO_REASON, OWN_ENDINGS, Code, Reason
from raccoon.model.states import State
from raccoon.model.units import format_duration
from raccoon.node.launcher import LauncherClient, ShepherdConnection
from raccoon.protocol.leases import Ending, Grant, Lease, Orders, Phase, Report, Result

_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 0.01, 2.0
# How long the launcher may take, and a shepherd after SIGCONT, unless `kill_timeout` is shorter.
_BRIEF_SILENCE_SECONDS = 10
# A result waits this long for the cleaning up, so that a short job's end is one report and one commit.
_CLEANING_SECONDS = 0.05
_SHORTAGES = (Code.PROCESS_SHORTAGE, Code.DISK_FULL)
log = logging.getLogger(__name__)


class OwnerClaim(NamedTuple):
    action: OwnerAction | None = None
    reason: str = ""


class NodeServices(Protocol):
    """What an attempt needs of its node daemon."""

    clock: Any
    launcher: LauncherClient

    def make_directories(self, grant: Grant) -> Awaitable[Lease]:
        """Check the user, and write the job's files. Raises RaccoonError or OSError if the job cannot run here."""

    def remove_directories(self, record: LeaseRecord) -> Awaitable[None]: ...

    def has_hook(self, kind: str, lease: Lease) -> bool: ...

    def run_hook(self, kind: str, lease: Lease) -> Awaitable[tuple[str, str] | None]:
        """Run the prologue or the epilogue. Gives the node on which it failed, and why."""

    def owner_claim(self, lease: Lease) -> OwnerClaim: ...

    def logins_of(self, attempt: "Attempt") -> tuple[bool, tuple[Login, ...]]:
        """Say whether its user has logged in here, and which of the logins count as this job's."""

    def last_logins(self, attempt: "Attempt") -> tuple[Login, ...]:
        """Give the logins that end with this job, because it is its user's last here."""

    def on_change(self, attempt: "Attempt") -> None: ...


class Attempt:
    def __init__(self, host: NodeServices, entry: Entry, record: LeaseRecord) -> None:
        self._host, self.entry, self.record = host, entry, record
        self.is_abandoned = False  # the master has no more use for it
        self.is_empty = False  # its processes are gone
        self.ended_logins: tuple[Login, ...] = ()
        self.status: Status | None = None  # from the shepherd that is connected
        self._program: Program | None = None
        self._result: Result | None = None
        self._waits_for, self._stuck = NO_REASON, ""
        self._started_at: float | None = None  # on the host's monotonic clock
        self._connection: ShepherdConnection | None = None
        self._is_own_shepherd = False  # this daemon asked for it
        self._sent: Control | None = None
        self._has_sent_program = False
        self._watchdog: Any = None
        self._is_awaiting_answer = False
        self._had_shepherd_at = host.clock.seconds()
        self._spawn_error = "see the node daemon's log"
        self._shepherd_done: Deferred[None] | None = None

    @property
    def lease(self) -> Lease:
        return self.record.lease

    @property
    def orders(self) -> Orders:
        return self.record.orders or Orders(wall_seconds=0)

    def report(self) -> Report:
        record, result, status = self.record, self._result, self.status or Status()
        claim = self._host.owner_claim(self.lease) if record.phase is Phase.READY else OwnerClaim()
        return Report(
            self.lease.id,
            record.phase,
            self.lease.submitted_at,
            wall_seconds=self.orders.wall_seconds,
            waits_for=self._waits_for,
            started_seconds_ago=None if self._started_at is None else self._host.clock.seconds() - self._started_at,
            ended_seconds_ago=max(0.0, time.time() - result.ended_at) if result else 0,
            ending=result.ending if result else status.ending,
            result=result,
            cpu_seconds=status.cpu_seconds,
            owner_action=claim.action,
            owner_reason=claim.reason,
            drain=record.drain,
            stuck=self._stuck,
        )

    def start(self, grant: Grant | None) -> None:
        """Set the attempt going: with its grant, or from where an earlier daemon left it."""
        Deferred.fromCoroutine(self._live(grant))

    def update(self, **changes: Any) -> None:
        """Change the lease's record, and tell the shepherd what follows from it."""
        if (record := self.record._replace(**changes)) != self.record:
            self.record = record
            try:
                self.entry.save(record)
            except OSError as error:
                log.error("lease %s: cannot save it, so a restart would lose it: %s", self.lease.id, error.strerror)
        self.send_control()

    def run(self, program: Program) -> None:
        if self._started_at is None:
            self._program = program
            self.send_control()

    def stop(self, ending: Ending) -> None:
        """End the job here. The first cause stands."""
        if self.record.stop is None and self._result is None:
            if not ending.ordered:
                log.info("job %s: %s", self.lease.job_id, ending.reason.text)
            self.update(stop=ending)

    def abandon(self, ending: Ending) -> None:
        """Kill what still runs at once, because the job may be about to run elsewhere."""
        if not self.is_abandoned:
            self.is_abandoned = True
            self.update(orders=self.orders._replace(grace_seconds=0), stop=self.record.stop or ending)
            self._host.clock.callLater(self.orders.kill_seconds, self._check_abandoned)

    def _check_abandoned(self) -> None:
        if self.record.phase is not Phase.CLEAN:
            waited = format_duration(self.orders.kill_seconds)
            self._note_stuck(self._stuck or f"it is not clean {waited} after it was given up")

    def _note_stuck(self, text: str) -> None:
        if text != self._stuck:
            self._stuck = text
            if text:
                log.error("job %s is stuck: %s", self.lease.job_id, text)
            self._host.on_change(self)

    def fail(self, error: Exception) -> None:
        """End the job because Raccoon's own work on it raised."""
        log.error("job %s: Raccoon failed", self.lease.job_id, exc_info=error)
        self.stop(Ending(State.LOST, Reason(Code.INTERNAL_ERROR, f"Raccoon failed on {self.lease.host}: {error!r}")))

    async def _live(self, grant: Grant | None) -> None:
        try:
            await self._prepare(grant)
        except Exception as error:
            self.fail(error)
        await self._until_empty(trusts_exit_file=True)
        if self.record.phase is Phase.READY and (logins := self._host.last_logins(self)):
            # The user's logins end with their last job. One more shepherd kills them, though the result is known.
            self.ended_logins, self.is_empty = logins, False
            await self._until_empty(trusts_exit_file=False)
        report_soon = self._host.clock.callLater(_CLEANING_SECONDS, self._host.on_change, self)
        try:
            await self._clean_up()
        except Exception:
            log.exception("job %s: cleaning up after it failed", self.lease.job_id)
        if report_soon.active():
            report_soon.cancel()
        self.record, self._stuck = self.record._replace(phase=Phase.CLEAN), ""
        self._host.on_change(self)

    async def _prepare(self, grant: Grant | None) -> None:
        while grant is not None and self.record.stop is None and not await self._make_directories(grant):
            await self._pause(self._host.launcher.seconds_until_turn(after_shortage=True) + _LONGEST_RETRY_SECONDS / 4)
        if self.record.stop is not None or self.record.phase not in (Phase.PREPARING, Phase.PROLOGUE):
            return
        if self._host.has_hook("prologue", self.lease):
            self.update(phase=Phase.PROLOGUE, needs_epilogue=True)
            if failure := await self._host.run_hook("prologue", self.lease):
                self.update(drain=failure)
                self._refuse(f"{failure[0]} refused it: {failure[1]}")
        if self.record.stop is None:
            self._waits_for = NO_REASON
            self.update(phase=Phase.READY, needs_epilogue=True)
            self._host.on_change(self)

    async def _make_directories(self, grant: Grant) -> bool:
        """Returns False if it should be tried again."""
        try:
            self.entry.create()
            self.entry.save(self.record)
            lease = await self._host.make_directories(grant)
            self.record = self.record._replace(lease=lease)
        except RaccoonError as error:
            self._refuse(str(error))
        except OSError as error:
            if is_shortage(error):
                self._note_delay(shortage_reason(error))
                return False
            text = f"{self.lease.host} cannot make {error.filename}: {error.strerror}"
            self.stop(Ending(State.QUEUED, Reason(Code.NODE_ERROR, text)))
        return True

    def _refuse(self, why: str) -> None:
        self.stop(Ending(State.QUEUED, Reason(Code.START_REFUSED, why)))

    def _note_delay(self, reason: Reason) -> None:
        if reason != self._waits_for:
            self._waits_for = reason
            if reason.code in _SHORTAGES:
                log.info("job %s %s", self.lease.job_id, reason.text)
            self._host.on_change(self)

    def _pause(self, seconds: float) -> Deferred[None]:
        return deferLater(self._host.clock, seconds, lambda: None)

    async def _until_empty(self, trusts_exit_file: bool) -> None:
        """See to it that there is a shepherd until the job's processes are gone."""
        retry_seconds, was_short = _FIRST_RETRY_SECONDS, False
        while True:
            try:
                if wait_seconds := self._host.launcher.seconds_until_turn(was_short):
                    await self._pause(wait_seconds)
                await self._follow_shepherd(trusts_exit_file)
            except OSError as error:
                self._spawn_error = str(error)
                if is_shortage(error):
                    self._note_delay(shortage_reason(error))
            except Exception as error:
                self.fail(error)
            self._disconnect()
            if self.is_empty:
                return
            self._give_up_if_overdue()
            if not (was_short := self._waits_for.code in _SHORTAGES):
                await self._pause(retry_seconds)
                retry_seconds = min(retry_seconds * 2, _LONGEST_RETRY_SECONDS)

    async def _follow_shepherd(self, trusts_exit_file: bool) -> None:
        """Settle the result from the spool, or else follow a shepherd until it reports one or goes."""
        if self.record.phase in (Phase.PREPARING, Phase.PROLOGUE):
            self._settle_unstarted()
            return
        self._claim_if_begun()
        self._shepherd_done = Deferred()
        with self.entry.lock() as lock:
            if lock is not None and trusts_exit_file and self._settle_from_spool():
                return
            self._connection = self._host.launcher.connect(self.entry, lock, self._on_status, self._on_shepherd_done)
            self._is_own_shepherd = lock is not None
        self.send_control()
        await self._shepherd_done

    def _claim_if_begun(self) -> None:
        """Keep a job whose spool directory was removed under it from running again."""
        if not os.path.isdir(self.entry.directory) or (self._started_at is not None and not self.entry.is_claimed()):
            self.entry.create()
            self.entry.save(self.record)
            os.close(self.entry.claim(self.lease.tag))

    def _settle_from_spool(self) -> bool:
        """Returns whether the job is over, with no need for another shepherd."""
        try:
            result = self.entry.result()
        except DamagedFileError as error:
            reason = Reason(Code.DAMAGED_FILE, f"on {self.lease.host}, {error}, so its result is unknown")
            self.stop(Ending(State.LOST, reason))
            self._result = self._result or Result(Ending(State.LOST, reason), time.time())
            return False
        if result is not None:
            self._take_result(result)
        elif self.record.stop is not None and not self.entry.is_claimed() and not self.record.inherited.steps:
            self._settle_unstarted()
        return self.is_empty

    def _give_up_if_overdue(self) -> None:
        """Deal with a job for which no shepherd can be started."""
        waited = self._host.clock.seconds() - self._had_shepherd_at
        why = self._waits_for or Reason(Code.NODE_ERROR, f"waits for a shepherd: {self._spawn_error}")
        if self.entry.is_claimed() or self._result is not None:
            if waited > self.orders.kill_seconds:
                self._note_stuck(self._stuck or f"it still {why.text}")
        elif self.lease.start_seconds is not None:
            if uptime() - self.record.granted_at > self.lease.start_seconds:
                self.stop(Ending(State.QUEUED, Reason(why.code, f"on {self.lease.host} it still {why.text}")))
        elif waited > self.orders.slack_seconds:
            self.stop(Ending(State.LOST, Reason(Code.SHEPHERD_LOST, f"on {self.lease.host} it still {why.text}")))

    def _settle_unstarted(self) -> None:
        assert self.record.stop is not None
        self._take_result(Result(self.record.stop, time.time(), never_began=True))

    def _take_result(self, result: Result) -> None:
        # A shepherd can name only what it saw: an order without its reason, or the death of the one before it.
        is_damaged = self.record.stop is not None and self.record.stop.reason.code is Code.DAMAGED_FILE
        if self.record.stop is not None and (
            result.ending.ordered or (is_damaged and result.ending.outcome is State.LOST)
        ):
            result = result._replace(ending=self.record.stop._replace(interrupted=result.ending.interrupted))
        if self._result is None and self.record.stop is None and result.ending.reason.code not in OWN_ENDINGS:
            log.info("job %s: %s", self.lease.job_id, result.ending.reason.text)
        self._result, self._waits_for, self.is_empty = self._result or result, NO_REASON, not result.stuck
        if result.stuck:
            self._note_stuck(result.stuck)

    def _on_status(self, status: Status) -> None:
        earlier, self.status = self.status, status
        self._is_awaiting_answer = False
        self._watch(self.orders.kill_seconds, self._ping)
        if status.started_at is not None:
            self._started_at = self._host.clock.seconds() - (time.time() - status.started_at)
            self._program = None
        if status.result is not None:
            self._take_result(status.result)
        if self.is_empty:
            self._on_shepherd_done()
        elif status.waits_for != self._waits_for:
            self._note_delay(status.waits_for)
        elif _gist(status) != _gist(earlier or Status()):
            self._host.on_change(self)

    def _on_shepherd_done(self) -> None:
        done, self._shepherd_done = self._shepherd_done, None
        if done is not None:
            done.callback(None)

    def _disconnect(self) -> None:
        if self._connection is not None:
            self._connection.close()
        if self.status is not None and self.status.waits_for.code not in _SHORTAGES:
            self._had_shepherd_at = self._host.clock.seconds()
        self._connection = self._sent = self.status = None
        self._has_sent_program = self._is_awaiting_answer = False
        self._cancel_watchdog()

    def send_control(self) -> None:
        """Tell the shepherd what is wanted of it, if that has changed."""
        # A shepherd of format 1 has its time limit, which is not known here until the master has said it.
        has_orders = self.record.orders is not None or self.record.stop is not None or self._is_own_shepherd
        if self._connection is None or not has_orders:
            return
        control, program = self._control(), None if self._has_sent_program else self._program
        if control == self._sent and program is None:
            return
        first = {"lease": self.lease, "inherited": self.record.inherited} if self._sent is None else {}
        self._connection.send(control._replace(program=program, **first))  # type: ignore[arg-type]
        self._sent, self._has_sent_program = control, self._has_sent_program or program is not None
        if not self._is_awaiting_answer:
            self._is_awaiting_answer = True
            is_launcher = self._is_own_shepherd and self.status is None
            self._watch(self._brief_seconds if is_launcher else self.orders.kill_seconds, self._continue_shepherd)

    def _control(self) -> Control:
        orders, action = self.orders, self._host.owner_claim(self.lease).action
        has_logins, logins = self._host.logins_of(self)
        return Control(
            wall_seconds=orders.wall_seconds,
            slack_seconds=orders.slack_seconds,
            grace_seconds=orders.grace_seconds,
            kill_seconds=orders.kill_seconds,
            granted_at=self.record.granted_at,
            stop=self.record.stop or (self._result and self._result.ending),
            suspended=bool(orders.suspended_by) and not orders.job_is_stopping,
            frozen=action is OwnerAction.STOP and not orders.job_is_stopping,
            reniced=action is OwnerAction.RENICE,
            cores=self.record.cores,
            has_logins=has_logins,
            logins=self.ended_logins or logins,
        )

    @property
    def _brief_seconds(self) -> float:
        return min(self.orders.kill_seconds, _BRIEF_SILENCE_SECONDS)

    def _watch(self, seconds: float, action: Callable[[], None]) -> None:
        self._cancel_watchdog()
        self._watchdog = self._host.clock.callLater(seconds, action)

    def _cancel_watchdog(self) -> None:
        if self._watchdog is not None and self._watchdog.active():
            self._watchdog.cancel()

    def _ping(self) -> None:
        """Make the shepherd answer, since one that is stopped keeps no limit."""
        self._sent = None
        self.send_control()

    def _continue_shepherd(self) -> None:
        self._host.launcher.send_signal(self.entry, signal.SIGCONT)
        self._watch(self._brief_seconds, self._kill_shepherd)

    def _kill_shepherd(self) -> None:
        self._host.launcher.send_signal(self.entry, signal.SIGKILL)
        self._watch(self.orders.kill_seconds, lambda: self._note_stuck("its shepherd did not end after KILL"))

    async def _clean_up(self) -> None:
        self.record = self.record._replace(phase=Phase.EPILOGUE)
        try:
            if self.record.needs_epilogue and self._host.has_hook("epilogue", self.lease):
                failure = await self._host.run_hook("epilogue", self.lease)
                self.update(needs_epilogue=False, drain=self.record.drain or failure)
        finally:
            await self._host.remove_directories(self.record)


def _gist(status: Status) -> tuple[object, ...]:
    """Pick out what the master is told of."""
    return status.started_at is not None, status.ending, status.cpu_seconds
