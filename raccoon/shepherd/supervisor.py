"""The shepherd's loop: start the program, obey the daemon, keep the limits, and outlast every descendant.

It needs no daemon. One that sends orders is told when the program started, and sees the socket close at the end.
"""

import contextlib
import json
import math
import os
import selectors
import signal
import socket
import time

from raccoon.model.units import format_duration
from raccoon.shepherd import child
from raccoon.shepherd.limits import SAMPLE_SECONDS, Meter
from raccoon.shepherd.records import Exit, Spec
from raccoon.shepherd.terminal import Terminal
from raccoon.system import processes

ATTACH_SECONDS = 30
_KILL_REPEAT_SECONDS = 0.1
_LONGEST_SLEEP_SECONDS = 3600


class Supervisor:
    def __init__(self, folder: str, spec: Spec, control: socket.socket, claim: int) -> None:
        self._folder, self._spec, self._control, self._claim = folder, spec, control, claim
        self._selector = selectors.PollSelector()
        self._wake, self._waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._daemons: dict[socket.socket, bytes] = {}
        self._meter = Meter(spec.memory_bytes, spec.cpu_seconds)
        self._wall_seconds = spec.wall_seconds
        self._pid: int | None = None
        self._status: int | None = None
        self._error_pipe: int | None = None
        self._verdict: tuple[str | None, str] | None = None
        self._suspended = False
        # These are on the monotonic clock, so that setting the time changes no limit.
        self._began: float | None = None
        self._running_since: float | None = None
        self._used_seconds = 0.0
        self._attach_by = self._kill_at = self._sample_at = math.inf

    def run(self) -> Exit:
        self._listen()
        if self._spec.stdout is None:
            Terminal(self._folder, self._spec.uid, self._selector, self._fork, self._hang_up)
            self._attach_by = time.monotonic() + ATTACH_SECONDS
        else:
            self._fork(None)
        while not self._all_gone():
            for key, _ in self._selector.select(self._keep_time()):
                key.data()
        self._read_start_error()
        return self._result()

    def close(self) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.set_wakeup_fd(-1)
        for descriptor in (self._wake, self._waker, self._claim):
            os.close(descriptor)
        for daemon in self._daemons:
            daemon.close()
        self._selector.close()

    def _listen(self) -> None:
        signal.set_wakeup_fd(self._waker, warn_on_full_buffer=False)
        for number in (signal.SIGCHLD, signal.SIGTERM):
            signal.signal(number, lambda *_: None)
        self._selector.register(self._wake, selectors.EVENT_READ, self._on_signals)
        self._selector.register(self._control, selectors.EVENT_READ, self._accept)

    def _on_signals(self) -> None:
        if signal.SIGTERM in os.read(self._wake, 4096):
            self._stop("lost", "its shepherd was told to end, as when the master shuts down")

    def _hang_up(self) -> None:
        self._stop("cancelled", "its terminal was closed")

    def _fork(self, terminal: int | None) -> None:
        if self._verdict is not None:
            return
        self._attach_by = math.inf
        self._error_pipe, errors = os.pipe()
        # Until the child has dropped this process's handler, which would swallow a cancel.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        try:
            self._pid = os.fork()
        except OSError as error:
            self._verdict = "failed", f"cannot start a process: {error.strerror}"
        if self._pid == 0:
            child.become(self._spec, self._claim, errors, terminal)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
        os.close(errors)
        # The child can block on a hung file system or a FIFO, and the limits have to hold meanwhile.
        self._selector.register(self._error_pipe, selectors.EVENT_READ, self._read_start_error)
        self._running_since = time.monotonic()
        if self._meter.has_limits:
            self._sample_at = self._running_since + SAMPLE_SECONDS

    def _read_start_error(self) -> None:
        if self._error_pipe is None:
            return
        message = os.read(self._error_pipe, 65536)
        self._selector.unregister(self._error_pipe)
        os.close(self._error_pipe)
        self._error_pipe = None
        if message:
            self._verdict = "failed", message.decode("utf-8", "surrogateescape")
        else:
            self._began = time.monotonic()
            for daemon in self._daemons:
                self._announce(daemon)

    def _accept(self) -> None:
        daemon, _ = self._control.accept()
        self._daemons[daemon] = b""
        self._selector.register(daemon, selectors.EVENT_READ, lambda: self._take_orders(daemon))

    @property
    def _started_at(self) -> float | None:
        """On the clock as it now stands, which may have been set since."""
        return None if self._began is None else time.time() - (time.monotonic() - self._began)

    def _announce(self, daemon: socket.socket) -> None:
        if self._started_at is not None:
            with contextlib.suppress(OSError):
                daemon.sendall(json.dumps({"started_at": self._started_at}).encode() + b"\n")

    def _take_orders(self, daemon: socket.socket) -> None:
        try:
            data = daemon.recv(65536)
        except OSError:
            data = b""
        *lines, self._daemons[daemon] = (self._daemons[daemon] + data).split(b"\n")
        if not data:
            self._selector.unregister(daemon)
            del self._daemons[daemon]
            daemon.close()
        for orders in map(json.loads, lines):
            self._announce(daemon)
            self._wall_seconds = orders["wall_seconds"]
            if orders["stop"]:
                self._stop(None, "")
            elif orders["suspended"] != self._suspended and self._kill_at == math.inf:
                self._suspended = orders["suspended"]
                self._pause() if self._suspended else self._continue()

    def _pause(self) -> None:
        self._stop_clock()
        processes.freeze()

    def _continue(self) -> None:
        processes.thaw()
        self._running_since = time.monotonic()

    def _stop_clock(self) -> None:
        if self._running_since is not None:
            self._used_seconds += time.monotonic() - self._running_since
            self._running_since = None

    def _keep_time(self) -> float:
        """Act on what is due, and return the seconds until the next thing is."""
        now = time.monotonic()
        if now >= self._attach_by:
            self._stop("cancelled", f"nobody attached to its terminal within {ATTACH_SECONDS} s")
            return 0
        if now >= self._limit_at():
            self._stop("timeout", f"it reached its time limit of {format_duration(self._wall_seconds)}")
        if now >= self._sample_at:
            self._sample_at = now + SAMPLE_SECONDS
            if breach := self._meter.breach():
                self._stop("failed", breach)
        if now >= self._kill_at:
            processes.send_to_descendants(signal.SIGKILL)
            self._kill_at = now + _KILL_REPEAT_SECONDS
        due = min(self._attach_by, self._limit_at(), self._sample_at, self._kill_at)
        return min(due - time.monotonic(), _LONGEST_SLEEP_SECONDS)

    def _limit_at(self) -> float:
        if self._running_since is None or self._kill_at != math.inf:
            return math.inf
        return self._running_since + self._wall_seconds - self._used_seconds

    def _stop(self, outcome: str | None, reason: str) -> None:
        # A program that has already exited keeps its own result.
        self._reap()
        if self._verdict is None and self._status is None:
            self._verdict = outcome, reason
        self._terminate()

    def _terminate(self) -> None:
        if self._kill_at != math.inf:
            return
        self._kill_at = time.monotonic() + self._spec.grace_seconds
        hang_up = [signal.SIGHUP] if self._spec.stdout is None else []  # an interactive shell ignores TERM
        processes.send_to_descendants(signal.SIGTERM, *hang_up, signal.SIGCONT)

    def _reap(self) -> bool:
        """Whether any process is left. Every descendant of a subreaper leads back to one of its children."""
        try:
            while (ended := os.wait4(-1, os.WNOHANG))[0]:
                self._meter.add_reaped(ended[2])
                if ended[0] == self._pid and self._status is None:
                    self._status = ended[1]
                    self._stop_clock()
        except ChildProcessError:
            return False
        return True

    def _all_gone(self) -> bool:
        if self._pid is None:
            return self._verdict is not None
        if not self._reap():
            return True
        if self._status is not None:
            self._terminate()
        return False

    def _result(self) -> Exit:
        exit_code = killed_by = None
        if self._status is not None and self._started_at is not None:
            code = os.waitstatus_to_exitcode(self._status)
            exit_code, killed_by = (code, None) if code >= 0 else (None, -code)
        outcome, reason = self._verdict or _judge(exit_code, killed_by)
        cpu_seconds, peak_bytes = self._meter.totals()
        return Exit(
            outcome,
            reason,
            time.time(),
            self._started_at,
            exit_code,
            killed_by,
            cpu_seconds,
            peak_bytes,
            self._used_seconds,
        )


def _judge(exit_code: int | None, killed_by: int | None) -> tuple[str, str]:
    if killed_by is not None:
        return "failed", f"it was killed by signal {killed_by} ({signal.strsignal(killed_by)})"
    return ("completed", "") if exit_code == 0 else ("failed", f"it exited with status {exit_code}")
