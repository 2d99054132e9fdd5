"""Fetches one source's replies. Runs on the reactor, and hands the bytes on unread."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from twisted.internet.abstract import isIPAddress, isIPv6Address
from twisted.internet.endpoints import HostnameEndpoint, TCP4ClientEndpoint, connectProtocol
from twisted.internet.protocol import Protocol
from twisted.python.failure import Failure

from raccoon.daemon.monitor.sources import Source
from raccoon.metrics.replies import MAX_REPLY_BYTES, ReplyBuffer
from raccoon.metrics.sexp import MAX_LIST_BYTES, Garbage
from raccoon.system import sockets
from raccoon.system.reactor import adopt

SAMPLE, DESCRIPTION = b"S\r\n", b"#\r\n"
ANSWER_SECONDS = 10  # to connect, and again to begin the reply
PAUSE_SECONDS = 3  # within a reply
REPLY_SECONDS = 60


class Answer(NamedTuple):
    source: Source
    request: bytes
    data: bytes  # beside a problem, what had arrived by then
    problem: str
    peer: str
    at: float  # on the monotonic clock


class _Connection(Protocol):
    transport: Any

    def __init__(self, poller: "Poller") -> None:
        self._poller = poller

    def dataReceived(self, data: bytes) -> None:
        if self._poller.connection is self:
            self._poller.received(data)

    def connectionLost(self, reason: Any = None) -> None:
        if self._poller.connection is self:
            self._poller.lost()


class Poller:
    """One request at a time, each ending in one answer. The connection is kept for as long as the source allows."""

    def __init__(self, reactor: Any, source: Source, answered: Callable[["Poller", Answer], None]) -> None:
        self.source = source
        self.connection: _Connection | None = None
        self._reactor, self._answered = reactor, answered
        self._reply: ReplyBuffer | None = None
        self._request = SAMPLE
        self._timer: Any = None
        self._asked_at = 0.0
        self._reused = self._closed = False
        self._peer = "127.0.0.1"

    def ask(self, request: bytes) -> None:
        self._request = request
        self._reused = self.connection is not None
        if self._reused:
            self._send()
        elif isinstance(address := self.source.address, Path):
            self._connect_locally(address)
        else:
            # An address needs no look-up, so it must not queue behind names that resolve slowly.
            literal = isIPAddress(address.host) or isIPv6Address(address.host)
            endpoint = (TCP4ClientEndpoint if literal else HostnameEndpoint)(self._reactor, *address, ANSWER_SECONDS)
            connectProtocol(endpoint, _Connection(self)).addCallbacks(self._connected, self._not_connected)

    def close(self) -> None:
        self._closed = True
        self._end_request()
        self._disconnect()

    def _connect_locally(self, path: Path) -> None:
        connection = _Connection(self)
        try:
            adopt(self._reactor, sockets.connect(path, 0), connection)
        except OSError as error:
            self._finish(f"cannot be reached ({error.strerror})")
        else:
            self._connected(connection)

    def _connected(self, connection: _Connection) -> None:
        self.connection = connection
        self._peer = getattr(connection.transport.getPeer(), "host", self._peer)
        if self._closed:
            self._disconnect()
        else:
            self._send()

    def _not_connected(self, failure: Failure) -> None:
        self._finish(f"cannot be reached ({failure.getErrorMessage().rstrip('.')})")

    def _send(self) -> None:
        assert self.connection
        self._reply = ReplyBuffer(MAX_LIST_BYTES if len(self.source.nodes) == 1 else MAX_REPLY_BYTES)
        self._asked_at = time.monotonic()
        self._timer = self._reactor.callLater(ANSWER_SECONDS, self._timed_out)
        self.connection.transport.write(self._request)

    def received(self, data: bytes) -> None:
        if self._reply is None:
            if not data.isspace():
                # It would be taken for the start of the next reply.
                self._disconnect()
            return
        try:
            whole = self._reply.feed(data)
        except Garbage as error:
            self._reply = None
            self._finish(f"sends garbage: {error}")
            return
        if whole:
            self._finish()
        elif time.monotonic() - self._asked_at > REPLY_SECONDS:
            self._finish(f"took over {REPLY_SECONDS} seconds to reply")
        elif self._reply.data:
            self._timer.reset(PAUSE_SECONDS)

    def lost(self) -> None:
        self.connection = None
        if self._reply is None:
            return
        if self._reused and not self._reply.data:
            # It closed an idle connection just as the request went out.
            self._end_request()
            self.ask(self._request)
        else:
            self._finish("closed the connection before its reply was whole")

    def _timed_out(self) -> None:
        self._finish("left its reply unfinished" if self._reply and self._reply.data else "does not answer")

    def _finish(self, problem: str = "") -> None:
        data = bytes(self._reply.data) if self._reply else b""
        self._end_request()
        if problem:
            self._disconnect()
        if not self._closed:
            self._answered(self, Answer(self.source, self._request, data, problem, self._peer, time.monotonic()))

    def _end_request(self) -> None:
        self._reply = None
        if self._timer and self._timer.active():
            self._timer.cancel()

    def _disconnect(self) -> None:
        connection, self.connection = self.connection, None
        if connection:
            connection.transport.abortConnection()
