"""The bytes to and from one node daemon. They move on the reactor; what they say is posted to the wiki thread."""

import contextlib
import json
import os
import socket
from collections.abc import Callable
from typing import Any

from twisted.internet.error import ProcessExitedAlready
from twisted.internet.protocol import ProcessProtocol, Protocol

from raccoon.daemon.adoption import adopt
from raccoon.daemon.core import Core
from raccoon.protocol import node_socket, ssh
from raccoon.protocol.node_socket import Message

_MOST_LINE_BYTES = 16 * 1024 * 1024


class Pipe:
    def __init__(
        self, core: Core, on_message: Callable[["Pipe", Message], None], on_closed: Callable[["Pipe", str], None]
    ) -> None:
        self._core, self._on_message, self._on_closed = core, on_message, on_closed
        self._transport: Any = None
        self._hang_up: Callable[[], object] = lambda: None
        self._partial = b""

    def adopt(self, connection: socket.socket) -> None:
        self._core.reactor.callFromThread(self._adopt, connection)

    def run(self, argv: list[str]) -> None:
        self._core.reactor.callFromThread(self._run, argv)

    def send(self, message: Message) -> None:
        self._core.reactor.callFromThread(self._write, node_socket.encode(message))

    def close(self) -> None:
        self._core.reactor.callFromThread(self._close)

    def _adopt(self, connection: socket.socket) -> None:
        protocol = _Socket(self)
        try:
            adopt(self._core.reactor, connection, protocol)
        except OSError as error:
            self.closed(f"cannot use its socket: {error.strerror}")
            return
        self._transport = protocol.transport
        self._hang_up = self._transport.abortConnection

    def _run(self, argv: list[str]) -> None:
        try:
            self._transport = self._core.reactor.spawnProcess(_Process(self), argv[0], argv, env=dict(os.environ))
        except OSError as error:
            self.closed(f"cannot run {argv[0]}: {error.strerror}")
            return
        self._hang_up = lambda: self._transport.signalProcess("KILL")

    def _write(self, data: bytes) -> None:
        if self._transport is not None:
            self._transport.write(data)

    def _close(self) -> None:
        with contextlib.suppress(ProcessExitedAlready):
            self._hang_up()

    def received(self, data: bytes) -> None:
        *lines, self._partial = (self._partial + data).split(b"\n")
        if len(self._partial) > _MOST_LINE_BYTES:
            self._partial = b""
            self._close()
        # Any other line is from a shell's start-up files.
        for line in lines:
            if line.startswith(b'{"op":'):
                with contextlib.suppress(ValueError, RecursionError):
                    self._core.wiki.post(self._on_message, self, json.loads(line))
            elif line.startswith(b'{"error":'):
                self.closed("its node daemon takes orders only from root or from its own user")
                self._close()

    def closed(self, why: str) -> None:
        self._core.wiki.post(self._on_closed, self, why)


class _Socket(Protocol):
    def __init__(self, pipe: Pipe) -> None:
        self._pipe = pipe

    def dataReceived(self, data: bytes) -> None:
        self._pipe.received(data)

    def connectionLost(self, reason: Any = None) -> None:
        self._pipe.closed("its node daemon has stopped")


class _Process(ProcessProtocol):
    def __init__(self, pipe: Pipe) -> None:
        self._pipe = pipe
        self._errors = b""

    def outReceived(self, data: bytes) -> None:
        self._pipe.received(data)

    def errReceived(self, data: bytes) -> None:
        self._errors = (self._errors + data)[-4096:]

    def processEnded(self, reason: Any) -> None:
        stopped = reason.value.exitCode == 0
        self._pipe.closed("its node daemon has stopped" if stopped else ssh.complaint(self._errors))
