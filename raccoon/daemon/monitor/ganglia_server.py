"""The port that gmetad polls. Runs on the reactor, and answers from memory without waiting for any thread."""

from collections.abc import Callable, Iterator
from typing import Any

from twisted.internet.interfaces import IHalfCloseableProtocol
from twisted.internet.protocol import Factory, Protocol
from zope.interface import classImplements  # type: ignore[import-untyped]

from raccoon.connections import Connections

MAX_CONNECTIONS = 32
MAX_RECEIVED_BYTES = 4096
CONNECTION_SECONDS = 60


class _Dump(Protocol):
    """Closing with unread input would reset the connection, and gmetad would discard the poll. So the client closes."""

    transport: Any

    def __init__(self, server: "GangliaServer") -> None:
        self._server = server
        self._received = 0
        self._open_directions = 2

    def connectionMade(self) -> None:
        self._server.connections.allow(self.transport, CONNECTION_SECONDS)
        self._pieces = self._server.document()
        self.transport.registerProducer(self, False)

    def resumeProducing(self) -> None:
        if piece := next(self._pieces, None):
            self.transport.write(piece)
        else:
            self.transport.unregisterProducer()
            self.transport.loseWriteConnection()

    def stopProducing(self) -> None:
        self._pieces = iter(())

    def dataReceived(self, data: bytes) -> None:
        self._received += len(data)
        if self._received > MAX_RECEIVED_BYTES:
            self.transport.abortConnection()

    def readConnectionLost(self) -> None:
        self._open_directions -= 1
        if not self._open_directions:
            self.transport.loseConnection()

    writeConnectionLost = readConnectionLost

    def connectionLost(self, reason: Any = None) -> None:
        self._server.connections.forget(self.transport)


classImplements(_Dump, IHalfCloseableProtocol)


class GangliaServer(Factory[Any]):
    def __init__(self, reactor: Any, document: Callable[[], Iterator[bytes]]) -> None:
        self.connections, self.document = Connections(reactor, MAX_CONNECTIONS), document

    def buildProtocol(self, addr: Any) -> _Dump:
        return _Dump(self)
