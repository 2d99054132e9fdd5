"""The process that looks after one lease: it runs the program, keeps the limits, and outlasts the job's processes.

Each host of a job has one, and only the batch host's is given the program. It needs no daemon. One that connects sends
a Control and is answered with a Status, and is sent another whenever that changes. A shepherd that finds its attempt
already claimed has taken the place of a dead one: it kills what is left, and the job is lost.
"""

import contextlib
import math
import os
import selectors
import signal
import socket
import time
from collections.abc import Callable

from raccoon.execution import spool
from raccoon.execution.container import Container
from raccoon.execution.container.process_tree import ProcessTree
from raccoon.execution.control import DaemonConnections
from raccoon.execution.program import ProgramProcess, is_shortage, shortage_reason, write_last_line
from raccoon.execution.records import Control, Inherited, ShepherdRequest, Status, uptime
from raccoon.execution.steps import StepServer
from raccoon.model.errors import RaccoonError
from raccoon.model.program import SCRATCH_VARIABLE, Program
from raccoon.model.reason import NO_REASON, Code, Reason
from raccoon.model.states import State
from raccoon.model.units import format_duration
from raccoon.protocol.leases import ATTACH_SECONDS, Ending, Result
from raccoon.system import processes
from raccoon.system.processes import Process

_SAMPLE_SECONDS = 1.0
# With no limit to enforce, processes are sampled only for their peak memory.
_RELAXED_SAMPLE_SECONDS = 5.0
# How long the program may take to be executed before the job's status says what it waits for.
_QUIET_START_SECONDS = 1.0
# For steps to pass on their last output and their usage, and for sshd to log out.
_LOGOUT_SECONDS = 1.0
_RETRY_SECONDS = 1.0


class _NotNow(Exception):
    """The host is short of something. Nothing has run, and the shepherd leaves, to free its own process too."""

    def __init__(self, reason: Reason) -> None:
        self.reason = reason


class _Stopwatch:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._counted_seconds = 0.0
        self._since: float | None = None

    def run(self, is_running: bool) -> None:
        self._counted_seconds = self.seconds
        self._since = self._clock() if is_running else None

    @property
    def seconds(self) -> float:
        return self._counted_seconds + (0 if self._since is None else self._clock() - self._since)


class Shepherd:
    def __init__(self, request: ShepherdRequest, listener: socket.socket) -> None:
        self._entry, self._lock = spool.Entry(request.directory), request.lock
        self._selector = selectors.PollSelector()
        self._daemons = DaemonConnections(listener, self._selector)
        self._claim: int | None = None
        self._is_successor = False  # to a shepherd that had claimed the attempt
        self._program: Program | None = None  # while it waits for a terminal
        self._process: ProgramProcess | None = None
        self._is_reading_progress = False
        self._ending: Ending | None = None
        self._was_cut_short = False  # by Raccoon, and not by the program's own exit
        self._result: Result | None = None
        self._is_frozen = self._is_reniced = False
        # These are on the monotonic clock, so that setting the time changes no limit.
        self._attach_by = self._stopped_at = self._killed_at = self._emptied_at = math.inf
        self._sampled_at = time.monotonic()

    def run(self) -> None:
        """Everything stays open until the end: the daemon takes a closed socket and a free lock for that."""
        with contextlib.suppress(OSError):
            os.write(self._lock, processes.own_stat())
        control = self._daemons.first_control()
        if control is None or control.lease is None:
            return
        self._control, self._lease = control, control.lease
        # Time counts while a node sleeps, since the master may then give the job up. A laptop's jobs sleep with it.
        self._running, self._suspension = _Stopwatch(uptime if self._lease.node else time.monotonic), _Stopwatch(uptime)
        try:
            self._set_up(control.inherited or Inherited())
            self._supervise()
        except _NotNow as delay:
            if self._claim is not None:
                os.unlink(self._entry.claim_file)
            self._daemons.tell(Status(waits_for=delay.reason))
            return
        self._finish("")
        # On a full disk, keep the result until there is room for it, or the master has committed it.
        while not self._save_result() and os.path.isdir(self._entry.directory):
            self._handle_events(_RETRY_SECONDS)
            self._daemons.controls.clear()
            self._daemons.tell(self._status())

    def _set_up(self, inherited: Inherited) -> None:
        wake, waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
        for number in (signal.SIGCHLD, signal.SIGTERM):
            signal.signal(number, lambda *_: None)
        self._selector.register(wake, selectors.EVENT_READ, lambda: self._on_signals(os.read(wake, 4096)))
        self._is_successor = self._entry.is_claimed()
        loss, claim = self._read_claim() if self._is_successor else (NO_REASON, None)
        self._lease = self._lease._replace(tag=self._lease.tag or (claim.tag if claim else ""))
        self._container: Container = ProcessTree(self._lease, inherited.usage)
        self._container.follow_logins(self._control.has_logins, self._control.logins)
        self._steps: StepServer | None = None
        if self._is_successor:
            self._container.recover(claim.processes if claim else ())
            self._stop(Ending(State.LOST, loss, interrupted=bool(self._container.members())))
            return
        try:
            self._steps = StepServer(self._entry.step_socket, self._lease, self._container, self._selector, self)
        except OSError as error:
            if is_shortage(error):
                raise _NotNow(shortage_reason(error)) from None
            raise
        for step in filter(None, map(processes.find, inherited.steps)):
            self._note_step(step)
            self._steps.attach(step, in_job=False)

    def _read_claim(self) -> tuple[Reason, spool.Claim | None]:
        """Say why the attempt is lost, and give the claim if its processes may still be there."""
        try:
            claim = self._entry.read_claim()
        except spool.DamagedFileError as error:
            return Reason(Code.DAMAGED_FILE, f"on {self._lease.host}, {error}, so its result is unknown"), None
        if claim.boot_id != processes.boot_id():
            return Reason(Code.NODE_RESTARTED, f"{self._lease.host} was restarted while the job ran"), None
        where = f" on {self._lease.node}" if self._lease.node else ""
        text = f"its shepherd died{where}, so its result is unknown; its processes were ended"
        return Reason(Code.SHEPHERD_LOST, text), claim

    def _supervise(self) -> None:
        while True:
            while self._daemons.controls:
                self._obey(self._daemons.controls.pop(0))
            has_children = self._reap()
            if self._ending is None:
                self._keep_limits()
            if self._ending is not None and self._wind_down(has_children):
                return
            self._daemons.tell(self._status())
            self._handle_events(self._seconds_to_sleep())

    def _handle_events(self, timeout_seconds: float) -> None:
        for key, _ in self._selector.select(timeout_seconds):
            key.data()

    def _on_signals(self, numbers: bytes) -> None:
        if signal.SIGTERM in numbers:
            text = f"its shepherd was told to end, as when {self._lease.host} shuts down"
            self._stop(Ending(State.LOST, Reason(Code.SHEPHERD_LOST, text)))

    def _obey(self, control: Control) -> None:
        earlier, self._control = self._control, control._replace(program=None)
        self._container.follow_logins(control.has_logins, control.logins)
        if control.stop is not None:
            self._stop(control.stop)
        if self._ending is not None:
            return
        if control.program is not None and self._process is None and self._program is None:
            self._take_program(control.program)
        if control.cores != earlier.cores:
            self._container.pin(control.cores)
        self._suspension.run(control.suspended)
        self._running.run(self._process is not None and not control.suspended)
        self._restrain()

    def _restrain(self) -> None:
        """Freeze or renice the job, including what has come in since the last time, or undo that."""
        is_frozen = self._control.frozen or self._control.suspended
        if is_frozen:
            self._container.freeze()
        elif self._is_frozen:
            self._container.thaw()
        if self._control.reniced or self._is_reniced:
            self._container.renice(self._control.reniced)
        self._is_frozen, self._is_reniced = is_frozen, self._control.reniced

    def _take_program(self, program: Program) -> None:
        if self._seconds_left() <= 0:
            return
        if self._lease.interactive:
            self._program, self._attach_by = program, time.monotonic() + ATTACH_SECONDS
        else:
            self._start(program, terminal=None)

    def _start(self, program: Program, terminal: int | None) -> None:
        variables = {SCRATCH_VARIABLE: self._lease.scratch}
        program = program._replace(environment=program.environment | variables)
        try:
            claim = self._make_claim()
            self._process = ProgramProcess(program, self._lease, self._control.cores, self._container, claim, terminal)
        except OSError as error:
            if is_shortage(error):
                raise _NotNow(shortage_reason(error)) from None
            raise
        self._selector.register(self._process.progress, selectors.EVENT_READ, self._read_progress)
        self._is_reading_progress = True
        self._running.run(True)

    def _make_claim(self) -> int:
        if self._claim is None:
            self._claim = self._entry.claim(self._lease.tag)
        return self._claim

    def _read_progress(self) -> None:
        assert self._process is not None
        if self._is_reading_progress and not self._process.read_progress():
            self._is_reading_progress = False
            self._selector.unregister(self._process.progress)
            os.close(self._process.progress)

    def admit_step(self, step: Process) -> tuple[int, ...] | None:
        # Until KILL, a program that has been sent TERM may start steps, to save its work.
        if self._ending is not None and (self._process is None or self._killed_at != math.inf):
            raise RaccoonError(f"the job has been ended here: {self._ending.reason.text or self._ending.outcome}")
        is_waiting_for_program = self._lease.start_seconds is not None and not (self._process or self._program)
        if (self._is_frozen and self._ending is None) or is_waiting_for_program:
            return None
        self._note_step(step)
        return self._control.cores

    def _note_step(self, step: Process) -> None:
        # A full disk must not stop a job's steps. Its tag still finds what they start.
        with contextlib.suppress(OSError):
            spool.add_to_claim(self._make_claim(), step.key)

    def wants_terminal(self) -> bool:
        return self._program is not None and self._ending is None

    def on_terminal(self, slave: int) -> None:
        if self._program is not None and self._ending is None:
            program, self._program, self._attach_by = self._program, None, math.inf
            self._start(program, slave)

    def on_hang_up(self) -> None:
        self._stop(Ending(State.CANCELLED, Reason(Code.TERMINAL_CLOSED, "its terminal was closed")))

    def _reap(self) -> bool:
        """Collect the children that have ended. Returns whether any is left."""
        try:
            while (ended := os.wait4(-1, os.WNOHANG))[0]:
                pid, wait_status, usage = ended
                self._container.add_reaped(usage)
                if self._process is not None and pid == self._process.pid and self._process.wait_status is None:
                    self._process.wait_status = wait_status
                    self._on_program_exit(self._process)
        except ChildProcessError:
            return False
        return True

    def _on_program_exit(self, process: ProgramProcess) -> None:
        self._running.run(False)
        while self._is_reading_progress:
            self._read_progress()
        if self._ending is None:
            if process.failure.code is Code.PROCESS_SHORTAGE:
                raise _NotNow(process.failure)
            self._terminate(process.ending())

    def _seconds_left(self) -> float:
        """Say how long the program may yet run or, where there is none, how long the lease lasts."""
        control = self._control
        if self._process is not None:
            return control.wall_seconds - self._running.seconds
        if self._program is not None:
            return self._attach_by - time.monotonic()
        age = uptime() - control.granted_at
        if self._lease.start_seconds is not None:
            return self._lease.start_seconds - age
        return control.wall_seconds + control.slack_seconds + self._suspension.seconds - age

    def _ending_for_time(self) -> Ending:
        if self._process is not None:
            text = f"it reached its time limit of {format_duration(self._control.wall_seconds)}"
            if self._is_reading_progress:
                text += " before it began, while it waited for its directory or its input or output file to open"
            return Ending(State.TIMEOUT, Reason(Code.TIME_LIMIT, text))
        if self._program is not None:
            text = f"nobody attached to its terminal within {ATTACH_SECONDS} s"
            return Ending(State.CANCELLED, Reason(Code.TERMINAL_CLOSED, text))
        return Ending(State.FAILED, Reason(Code.LEASE_EXPIRED, f"its lease on {self._lease.host} expired"))

    def _sample_at(self) -> float:
        is_watched = self._lease.memory_bytes or self._lease.cpu_seconds or self._is_frozen or self._is_reniced
        return self._sampled_at + (_SAMPLE_SECONDS if is_watched else _RELAXED_SAMPLE_SECONDS)

    def _keep_limits(self) -> None:
        if self._seconds_left() <= 0:
            self._stop(self._ending_for_time())
        elif (
            self._process and self._is_reading_progress and (hang := self._process.hang(self._lease.start_seconds or 0))
        ):
            self._stop(Ending(State.FAILED, hang))
        elif time.monotonic() >= self._sample_at():
            self._sampled_at = time.monotonic()
            if limit := self._container.sample():
                where = f"on {self._lease.node}, " if self._lease.node else ""
                self._stop(Ending(State.FAILED, Reason(limit.code, where + limit.text)))
            else:
                self._restrain()

    def _stop(self, ending: Ending) -> None:
        # A program that has already exited keeps its own result.
        self._reap()
        if self._ending is None:
            self._was_cut_short = True
            is_in_use = self._steps is not None and self._steps.has_open_session()
            self._terminate(ending._replace(interrupted=ending.interrupted or is_in_use))

    def _terminate(self, ending: Ending) -> None:
        self._ending, self._stopped_at = ending, time.monotonic()
        self._container.sample()
        if self._grace_seconds():
            hang_up = [signal.SIGHUP] if self._lease.interactive and self._process else []  # a shell ignores TERM
            self._container.signal(signal.SIGTERM, *hang_up, signal.SIGCONT)

    def _grace_seconds(self) -> float:
        # A lease's term included the grace, and after it the master may run the job elsewhere.
        has_expired = self._ending is not None and self._ending.reason.code is Code.LEASE_EXPIRED and not self._process
        return 0 if has_expired or self._is_successor else self._control.grace_seconds

    def _wind_down(self, has_children: bool) -> bool:
        """Take the next step in ending the job's processes, and then their helpers. Returns whether all are gone."""
        now = time.monotonic()
        if (left := self._container.members()) or has_children:
            if now >= self._stopped_at + self._grace_seconds():
                self._killed_at = min(self._killed_at, now)
                self._container.kill()
        else:
            self._emptied_at = min(self._emptied_at, now)
            if not (left := self._helpers()):
                return True
            if now >= self._emptied_at + _LOGOUT_SECONDS:
                self._killed_at = min(self._killed_at, now)
                processes.send(left, signal.SIGKILL)
        if now >= self._killed_at + self._control.kill_seconds and self._result is None:
            self._finish(_describe_stuck(left, self._control.kill_seconds))
        return False

    def _helpers(self) -> list[Process]:
        sshds = [login.pid for login in self._control.logins if processes.is_alive(login.key)]
        logins = [*filter(None, map(processes.inspect, sshds)), *processes.descendants(sshds)]
        if self._steps is not None:
            self._steps.release_terminal()
            logins += self._steps.helpers()
        return [process for process in logins if process.state != "Z"]

    def _seconds_to_sleep(self) -> float:
        now = time.monotonic()
        if self._ending is not None:
            # Only the end of a child wakes the shepherd, and steps are not its children.
            until_kill = self._stopped_at + self._grace_seconds() - now
            pause = min(0.003 + (now - self._stopped_at) / 5, 0.5)
            return min(pause, until_kill) if until_kill > 0 else pause
        seconds = self._sample_at() - now
        if not self._control.suspended:
            seconds = min(seconds, self._seconds_left())
        return min(seconds, _QUIET_START_SECONDS) if self._is_reading_progress else seconds

    def _finish(self, stuck: str) -> None:
        """Settle the result, when the last process has gone or one is stuck."""
        assert self._ending is not None
        if self._result is not None:
            self._result = self._result._replace(stuck=stuck)
        else:
            self._result = self._make_result(self._ending, stuck)
            has_earlier_result = os.path.lexists(self._entry.exit_file)
            if self._was_cut_short and not self._result.never_began and not has_earlier_result:
                write_last_line(self._lease, self._ending.reason)
        self._save_result()
        self._daemons.tell(self._status())

    def _make_result(self, ending: Ending, stuck: str) -> Result:
        process = self._process
        began_at = process.began_at if process else None
        exit_code, killed_by = process.exit_code_and_signal if process else (None, None)
        may_have_begun = self._is_successor or began_at is not None or self._is_reading_progress
        return Result(
            ending,
            time.time(),
            self._container.usage()._replace(wall_seconds=self._running.seconds),
            elapsed_seconds=None if began_at is None else time.monotonic() - began_at,
            never_began=not may_have_begun,
            exit_code=exit_code,
            signal=killed_by,
            stuck=stuck,
        )

    def _save_result(self) -> bool:
        """Write `exit`, unless it is there already. Returns whether it now is."""
        assert self._result is not None
        try:
            if not os.path.lexists(self._entry.exit_file):
                self._entry.save_result(self._result)
        except OSError:
            return False
        return True

    def _status(self) -> Status:
        process, started_at, waits_for = self._process, None, NO_REASON
        if process is not None and process.began_at is not None:
            started_at = time.time() - (time.monotonic() - process.began_at)
        elif process is not None and time.monotonic() - process.forked_at >= _QUIET_START_SECONDS:
            waits_for = process.waits_for
        elif self.wants_terminal():
            waits_for = Reason(Code.TERMINAL, "waits for its user to attach to its terminal")
        # The master adds up the hosts' CPU time, for a limit that none reaches alone.
        cpu_seconds = self._container.usage().cpu_seconds if self._lease.cpu_seconds else 0
        return Status(started_at, self._steps is not None, waits_for, self._ending, cpu_seconds, self._result)


def _describe_stuck(left: list[Process], seconds: float) -> str:
    names = ", ".join(
        f"{process.pid} ({processes.name_of(process.pid)}, state {process.state})" for process in left[:3]
    )
    more = f" and {len(left) - 3} more" if len(left) > 3 else ""
    return f"process {names or 'hidden from /proc'}{more} did not end within {format_duration(seconds)} of KILL"
