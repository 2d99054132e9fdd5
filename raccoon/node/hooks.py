"""Running a site's prologue, epilogue or health check, or another helper program, within its time limit."""

import contextlib
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from typing import Any

from twisted.internet import threads
from twisted.internet.defer import Deferred
from twisted.python.threadpool import ThreadPool

from raccoon.model.text import from_bytes, printable
from raccoon.model.units import format_duration

_AT_ONCE = 32
_REASON_BYTES = 400
_SHORTAGE_PAUSE_SECONDS = 0.1
_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


class HookRunner:
    """Each hook is waited for on a thread."""

    def __init__(self, reactor: Any, home: str) -> None:
        self._reactor, self._home = reactor, home
        self._running: set[int] = set()
        self._stopping = False
        self._pool = ThreadPool(0, _AT_ONCE, "hook")
        self._pool.start()
        reactor.addSystemEventTrigger("before", "shutdown", self._stop)

    def run(
        self, kind: str, command: Sequence[str], timeout_seconds: float, variables: Mapping[str, str]
    ) -> Deferred[str]:
        """Fires with why it failed, or with nothing. One that a shutdown cuts short never fires, and is run again."""
        result: Deferred[str] = Deferred()
        environment = {"PATH": _PATH, "RACCOON_HOME": self._home, **variables}
        running = threads.deferToThreadPool(self._reactor, self._pool, self._run, command, timeout_seconds, environment)

        def finish(fault: str) -> None:
            if not self._stopping:
                result.callback(fault and f"its {kind} {fault}")

        running.addCallbacks(finish, result.errback)
        return result

    def _run(self, command: Sequence[str], timeout_seconds: float, environment: dict[str, str]) -> str:
        if self._stopping:
            return ""
        try:
            # A file, because a pipe would be held open by any daemon that the hook starts.
            with tempfile.TemporaryFile() as output:
                fault = self._wait(command, timeout_seconds, environment, output.fileno())
                output.seek(max(0, os.fstat(output.fileno()).st_size - _REASON_BYTES))
                said = printable(" ".join(from_bytes(output.read(_REASON_BYTES)).split()))
        except OSError as error:
            return f"{command[0]} cannot be run: {error.strerror}"
        return f"{fault}: {said}" if fault and said else fault

    def _wait(self, command: Sequence[str], timeout_seconds: float, environment: dict[str, str], output: int) -> str:
        # Popen waits for the exec, which can hang on a network file system. By way of sh, that is timed too.
        argv = ["/bin/sh", "-c", 'exec "$@"', "sh", *command]
        process = _start(argv, environment, output, time.monotonic() + timeout_seconds)
        self._running.add(process.pid)
        try:
            status = process.wait(timeout_seconds)
        except subprocess.TimeoutExpired:
            _kill(process.pid)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(1)
            return f"took over {format_duration(timeout_seconds)}"
        finally:
            self._running.discard(process.pid)
        return "" if status == 0 else f"exited with status {status}" if status > 0 else f"died of signal {-status}"

    def _stop(self) -> None:
        self._stopping = True
        for pid in list(self._running):
            _kill(pid)
        self._pool.stop()


def _start(argv: list[str], environment: dict[str, str], output: int, deadline: float) -> subprocess.Popen[bytes]:
    """Start a program, waiting out a shortage of processes."""
    while True:
        try:
            return subprocess.Popen(
                argv, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=environment, start_new_session=True
            )
        except BlockingIOError:
            if time.monotonic() > deadline:
                raise
            time.sleep(_SHORTAGE_PAUSE_SECONDS)


def _kill(group: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(group, signal.SIGKILL)
