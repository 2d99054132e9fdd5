"""HTTP on the Unix socket. Runs on the reactor, and keeps each user within a share of the daemon.

A user's calls go to the xmlrpc thread one at a time, so a flood waits behind itself and not in front of others.
"""

# mypy: allow-untyped-calls

import contextlib
import functools
import io
import json
import socket
from collections import deque
from typing import Any

from twisted.internet.protocol import ServerFactory, connectionDone
from twisted.python.failure import Failure
from twisted.web import http

from raccoon.daemon.api.dispatch import Dispatcher
from raccoon.daemon.core import Core
from raccoon.daemon.health import Health
from raccoon.model.errors import Fault, RaccoonError
from raccoon.model.units import format_size
from raccoon.protocol import codec
from raccoon.system import sockets

MAX_CONNECTIONS_PER_USER = 1024
MAX_PENDING_BYTES_PER_USER = 4 * codec.MAX_CALL_BYTES
IDLE_SECONDS = 120
_TOO_MUCH = f"your calls and unread answers are over the limit of {format_size(MAX_PENDING_BYTES_PER_USER)}"


class _UserShare:
    def __init__(self) -> None:
        self.connections = 0
        self.pending_bytes = 0
        self.calls: deque[_Call] = deque()
        self.busy = False


class _Call(http.Request):
    def __init__(self, channel: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(channel, parsePOSTFormSubmission=False)
        self.connection: _Connection = channel
        self.body = b""
        self.gone = False
        self._size = 0
        self._refusal: RaccoonError | None = None

    def gotLength(self, length: int | None) -> None:
        # Twisted would put a large body in a temporary file.
        self.content = io.BytesIO()
        if (length or 0) > codec.MAX_CALL_BYTES:
            self._refuse_size()

    def handleContentChunk(self, data: bytes) -> None:
        share = self.connection.share
        if self._refusal is not None:
            return
        if self._size + len(data) > codec.MAX_CALL_BYTES:
            self._refuse_size()
        elif share.pending_bytes + len(data) > MAX_PENDING_BYTES_PER_USER:
            self._refuse(_TOO_MUCH)
        else:
            self._size += len(data)
            share.pending_bytes += len(data)
            super().handleContentChunk(data)

    def _refuse_size(self) -> None:
        self._refuse(f"the call is over the limit of {format_size(codec.MAX_CALL_BYTES)}")

    def _refuse(self, message: str) -> None:
        self._refusal = RaccoonError(message, Fault.OVER_LIMIT)
        self.connection.refuse(self._refusal)

    def process(self) -> None:
        if self._refusal is not None:
            return
        if self.method == b"GET" and self.path == b"/health":
            self.answer(json.dumps(self.connection.server.health.report()).encode(), b"application/json")
        else:
            assert self.content is not None
            self.body = self.content.read()
            self.content.truncate(0)
            self.connection.server.enqueue(self)

    def answer(self, body: bytes, content_type: bytes = b"text/xml") -> None:
        self.release()
        if not self.gone:
            self.setHeader(b"Content-Type", content_type)
            self.setHeader(b"Content-Length", b"%d" % len(body))
            self.connection.answer_bytes = len(body)
            self.write(body)
            self.finish()

    def release(self) -> None:
        self.connection.share.pending_bytes -= self._size
        self._size, self.body = 0, b""

    def connectionLost(self, reason: Failure) -> None:
        self.gone = True
        self.release()
        super().connectionLost(reason)


class _Connection(http.HTTPChannel):
    requestFactory = _Call
    timeOut = IDLE_SECONDS

    def __init__(self, server: "_Server") -> None:
        super().__init__()
        self.server = server
        self.answer_bytes = 0
        self._unread_bytes = 0
        self._refused = False

    def connectionMade(self) -> None:
        super().connectionMade()
        self.peer = sockets.peer_of(self.transport.getHandle())  # type: ignore[union-attr]
        self.share = self.server.shares.setdefault(self.peer.uid, _UserShare())
        self.share.connections += 1
        if self.share.connections > MAX_CONNECTIONS_PER_USER:
            message = f"you have more than the limit of {MAX_CONNECTIONS_PER_USER:,} connections to the daemon"
            self.refuse(RaccoonError(message, Fault.OVER_LIMIT))
            self.loseConnection()

    def refuse(self, error: RaccoonError) -> None:
        """Answer at once. What the client is still sending is dropped, since closing would hide the answer from it."""
        self._refused = True
        body = codec.encode_fault(error)
        head = b"HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Type: text/xml\r\nContent-Length: %d\r\n\r\n"
        self.write(head % len(body) + body)
        self.setTimeout(5)

    def dataReceived(self, data: bytes) -> None:
        if not self._refused:
            super().dataReceived(data)

    def pauseProducing(self) -> None:
        """The client is slow to read an answer, which counts against its user until it has."""
        self._hold_back(self.answer_bytes)
        super().pauseProducing()

    def resumeProducing(self) -> None:
        self._hold_back(0)
        super().resumeProducing()

    def _hold_back(self, size: int) -> None:
        self.share.pending_bytes += size - self._unread_bytes
        self._unread_bytes = size

    def connectionLost(self, reason: Failure = connectionDone) -> None:
        self._hold_back(0)
        self.share.connections -= 1
        super().connectionLost(reason)


class _Server(ServerFactory):
    noisy = False

    def __init__(self, core: Core, health: Health) -> None:
        self.health = health
        self.shares: dict[int, _UserShare] = {}
        self._core = core
        self._dispatcher = Dispatcher(core)

    def buildProtocol(self, addr: object) -> _Connection:
        return _Connection(self)

    def enqueue(self, call: _Call) -> None:
        call.connection.share.calls.append(call)
        if not call.connection.share.busy:
            self._next(call.connection.share)

    def _next(self, share: _UserShare) -> None:
        while share.calls and (share.calls[0].gone or share.pending_bytes > MAX_PENDING_BYTES_PER_USER):
            dropped = share.calls.popleft()
            # Not from here, since an answer can bring in the next call on its connection.
            self._core.reactor.callLater(
                0, dropped.answer, codec.encode_fault(RaccoonError(_TOO_MUCH, Fault.OVER_LIMIT))
            )
        share.busy = bool(share.calls)
        if share.busy:
            call = share.calls.popleft()
            tell = functools.partial(self._core.reactor.callFromThread, self._on_progress, call)
            self._core.xmlrpc.post(self._dispatcher.dispatch, call.connection.peer, call.body, tell)

    def _on_progress(self, call: _Call, answer: bytes | None, ends_turn: bool) -> None:
        if answer is not None:
            call.answer(answer)
        if ends_turn:
            self._next(call.connection.share)


def listen(core: Core, health: Health) -> None:
    # Twisted uses the address again at shutdown, so it has to stay good until then.
    held = contextlib.ExitStack()
    address = held.enter_context(sockets.short_address(core.instance.socket))
    core.reactor.addSystemEventTrigger("after", "shutdown", held.close)
    core.instance.socket.unlink(missing_ok=True)
    mode = 0o666 if core.instance.serves_everyone else 0o600
    core.reactor.listenUNIX(address, _Server(core, health), backlog=socket.SOMAXCONN, mode=mode)
