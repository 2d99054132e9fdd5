"""The node daemon's way to shepherds: connecting to one, having one forked, and dealing with one that hangs."""

# mypy: allow-untyped-calls

import contextlib
import logging
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from typing import Any, BinaryIO

from twisted.protocols.basic import LineOnlyReceiver

import raccoon.execution
from raccoon.execution.records import Control, ShepherdRequest, Status
from raccoon.execution.spool import Entry
from raccoon.protocol import records
from raccoon.system import processes, sockets
from raccoon.system.reactor import adopt

_PROGRAM = os.path.join(os.path.dirname(raccoon.execution.__file__), "__main__.py")
# While the host is short of processes or disk, shepherds are started one at a time, this far apart.
_SHORTAGE_PAUSE_SECONDS = 0.05
log = logging.getLogger(__name__)


class ShepherdConnection(LineOnlyReceiver):
    delimiter = b"\n"
    MAX_LENGTH = 1024 * 1024

    def __init__(self, on_status: Callable[[Status], None], on_closed: Callable[[], None]) -> None:
        self._on_status, self._on_closed = on_status, on_closed

    def send(self, control: Control) -> None:
        self.sendLine(records.to_line(control).rstrip())

    def close(self) -> None:
        self._on_status, self._on_closed = lambda _: None, lambda: None
        transport: Any = self.transport
        transport.abortConnection()

    def lineReceived(self, line: bytes) -> None:
        self._on_status(records.from_line(Status, line))

    def connectionLost(self, reason: Any = None) -> None:
        self._on_closed()


class LauncherClient:
    def __init__(self, reactor: Any) -> None:
        self._reactor = reactor
        self._process: subprocess.Popen[bytes] | None = None
        self._channel: socket.socket | None = None
        self._next_turn_at = 0.0

    def start(self) -> socket.socket:
        """Start the launcher unless it is running. Returns the way to it."""
        if self._process is None or self._channel is None or self._process.poll() is not None:
            if self._channel is not None:
                self._channel.close()
            self._process, (self._channel, theirs) = None, socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            self._channel.setblocking(False)
            with theirs:
                self._process = subprocess.Popen(
                    [sys.executable, "-I", "-S", "-X", "utf8", _PROGRAM, str(theirs.fileno())],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    cwd="/",
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,
                )
        return self._channel

    def connect(
        self, entry: Entry, lock: BinaryIO | None, on_status: Callable[[Status], None], on_closed: Callable[[], None]
    ) -> ShepherdConnection:
        """Connect to the entry's shepherd. Given its lock, ask for a new one; the connection closes if none comes."""
        with contextlib.ExitStack() as stack:
            if lock is not None:
                channel = self.start()
                listener = stack.enter_context(sockets.listen(entry.control_socket, 0o600))
            # Connected first, so that no shepherd starts that an order could not reach.
            connection = stack.enter_context(sockets.connect(entry.control_socket, timeout_seconds=0))
            if lock is not None:
                if lock.tell():
                    lock.truncate(0)
                ShepherdRequest(entry.directory, lock.fileno(), listener.fileno()).send(channel)
            protocol = ShepherdConnection(on_status, on_closed)
            adopt(self._reactor, connection, protocol)
        return protocol

    def seconds_until_turn(self, after_shortage: bool) -> float:
        """Take a place in the line for a shepherd, if there is a shortage."""
        now = self._reactor.seconds()
        if not after_shortage and self._next_turn_at <= now:
            return 0
        self._next_turn_at = max(now, self._next_turn_at) + _SHORTAGE_PAUSE_SECONDS
        return float(self._next_turn_at - now)

    def send_signal(self, entry: Entry, number: signal.Signals) -> None:
        """Signal the entry's shepherd or, if none has begun, the launcher that owes it one."""
        if shepherd := entry.shepherd():
            log.warning(
                "lease %s: its shepherd (pid %d) does not answer; sending %s", entry.id, shepherd.pid, number.name
            )
            processes.send([shepherd], number)
        elif self._process is not None:
            log.warning(
                "lease %s: the launcher (pid %d) does not answer; sending %s", entry.id, self._process.pid, number.name
            )
            self._process.send_signal(number)
