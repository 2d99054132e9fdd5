"""HTTP on the web port, within limits. Runs on the reactor.

A connection carries one request, so one deadline covers a client that is idle, slow to ask or slow to read.
"""

# mypy: allow-untyped-calls

import io
from http import HTTPStatus
from typing import Any

from twisted.internet.protocol import ServerFactory, connectionDone
from twisted.python.failure import Failure
from twisted.web import http

from raccoon.connections import Connections
from raccoon.daemon.web.reply import Reply, plain
from raccoon.daemon.web.routes import Routes

MAX_CONNECTIONS = 256
MAX_REQUEST_BYTES = 16 * 1024
CONNECTION_SECONDS = 30
_REFUSED_SECONDS = 2
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; form-action 'self'; base-uri 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
    "Vary": "Accept-Encoding",
    "Allow": "GET, HEAD",
    "Connection": "close",
}


class _Request(http.Request):
    def __init__(self, channel: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(channel, parsePOSTFormSubmission=False)
        self._connection: _Connection = channel

    def gotLength(self, length: int | None) -> None:
        self.content = io.BytesIO()
        if length != 0:
            self._connection.refuse(HTTPStatus.METHOD_NOT_ALLOWED, "the page is read-only, so a request has no body")

    def process(self) -> None:
        connection, routes = self._connection, self._connection.server.routes
        if connection.is_taken:
            return
        connection.is_taken = True
        host = ",".join(value.decode("latin-1") for value in self.requestHeaders.getRawHeaders(b"Host", []))
        if not routes.is_own(host, connection.getHost().host):
            message = "the request's Host header is not a name of this server; if it should be, add it to web.hosts"
            self._answer(plain(HTTPStatus.FORBIDDEN, message))
        elif self.method not in (b"GET", b"HEAD"):
            self._answer(plain(HTTPStatus.METHOD_NOT_ALLOWED, "the page is read-only; use GET"))
        else:
            routes.get(self.uri.decode("utf-8", "replace"), self._answer)

    def _answer(self, reply: Reply) -> None:
        if self._connection.transport not in self._connection.server.connections:
            return
        body, headers = reply.body, _HEADERS | {"Content-Type": reply.content_type}
        if reply.gzipped and b"gzip" in (self.getHeader(b"Accept-Encoding") or b"").replace(b",", b" ").split():
            body, headers["Content-Encoding"] = reply.gzipped, "gzip"
        self.setResponseCode(reply.status.value)
        for name, value in (headers | {"Content-Length": str(len(body))}).items():
            self.setHeader(name, value)
        self.write(body)
        self.finish()


class _Connection(http.HTTPChannel):
    requestFactory = _Request
    transport: Any

    def __init__(self, server: "Server") -> None:
        super().__init__()
        self.server = server
        self.is_taken = False  # whether its one request has been read, or refused
        self._received = 0

    def connectionMade(self) -> None:
        super().connectionMade()
        self.server.connections.allow(self.transport, CONNECTION_SECONDS)

    def checkPersistence(self, request: object, version: bytes) -> bool:
        return False

    def dataReceived(self, data: bytes) -> None:
        self._received += len(data)
        if self.is_taken:
            return
        if self._received > MAX_REQUEST_BYTES:
            message = f"the request is over the limit of {MAX_REQUEST_BYTES // 1024} KB"
            self.refuse(HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE, message)
            return
        try:
            super().dataReceived(data)
        except ValueError:  # Twisted's, at a length with thousands of digits
            self.refuse(HTTPStatus.BAD_REQUEST, "the request is not valid HTTP")

    def refuse(self, status: HTTPStatus, message: str) -> None:
        """What the client is still sending is dropped, since closing both ways would hide the answer from it."""
        self.is_taken, body = True, plain(status, message).body
        headers = _HEADERS | {"Content-Type": "text/plain", "Content-Length": str(len(body))}
        self.writeHeaders(b"HTTP/1.1", b"%d" % status, status.phrase.encode(), headers.items())
        self.write(body)
        self.server.connections.allow(self.transport, _REFUSED_SECONDS)

    def connectionLost(self, reason: Failure = connectionDone) -> None:
        self.server.connections.forget(self.transport)
        super().connectionLost(reason)


class Server(ServerFactory):
    def __init__(self, reactor: Any, routes: Routes) -> None:
        self.connections, self.routes = Connections(reactor, MAX_CONNECTIONS), routes

    def buildProtocol(self, addr: object) -> _Connection:
        return _Connection(self)
