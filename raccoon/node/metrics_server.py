"""Answers Supermon's requests with this machine's figures. It only reads, so anyone may ask."""

import time
from collections.abc import Callable, Sequence
from typing import Any

from twisted.internet.interfaces import IHalfCloseableProtocol
from twisted.internet.protocol import Factory
from twisted.protocols.basic import LineReceiver
from zope.interface import classImplements  # type: ignore[import-untyped]

from raccoon import __version__
from raccoon.connections import Connections
from raccoon.metrics.atoms import to_atom
from raccoon.node.sampler import category, sample

MAX_REQUEST_BYTES = 256
MAX_CONNECTIONS = 64
IDLE_SECONDS = 600
# However often clients ask, the machine is measured no more often than this.
_FRESH_SECONDS = 0.05


class _Client(LineReceiver):
    delimiter = b"\n"
    MAX_LENGTH = MAX_REQUEST_BYTES
    transport: Any

    def __init__(self, server: "MetricsServer") -> None:
        self._server = server

    def connectionMade(self) -> None:
        # A client that does not read its replies is not read from either, so they cannot pile up.
        self.transport.registerProducer(self, True)
        self._server.connections.allow(self.transport, IDLE_SECONDS)

    def lineReceived(self, line: bytes) -> None:
        request = line.strip()
        if request in (b"S", b"#"):
            self._server.connections.allow(self.transport, IDLE_SECONDS)
            # The dialect describes itself. Some clients read up to an empty line.
            self.transport.write(self._server.reply() + b"\n\n")
        elif request:
            self._refuse(b"unknown request; send S and a line end")

    def lineLengthExceeded(self, line: bytes) -> None:
        self._refuse(b"a request has at most %d bytes" % MAX_REQUEST_BYTES)

    def _refuse(self, why: bytes) -> None:
        self.transport.write(b"(error %s)\n\n" % why)
        self.readConnectionLost()

    def readConnectionLost(self) -> None:
        """A client such as `nc` closes its side as soon as it has asked, and is still owed the reply."""
        self.transport.unregisterProducer()
        self.transport.loseConnection()

    writeConnectionLost = readConnectionLost

    def connectionLost(self, reason: Any = None) -> None:
        self._server.connections.forget(self.transport)


classImplements(_Client, IHalfCloseableProtocol)


class MetricsServer(Factory[Any]):
    """Serves the same figures under each of the names."""

    noisy = False

    def __init__(self, reactor: Any, names: Callable[[], Sequence[str]]) -> None:
        self._names = names
        self._sample, self._sampled_at = "", -float("inf")
        self.connections = Connections(reactor, MAX_CONNECTIONS)

    def buildProtocol(self, addr: Any) -> _Client:
        return _Client(self)

    def reply(self) -> bytes:
        if time.monotonic() - self._sampled_at > _FRESH_SECONDS:
            self._sample = sample() + category("raccoon", {"version": [__version__]})
            self._sampled_at = time.monotonic()
        hosts = (f"({to_atom(name)} ({self._sample}))" for name in self._names())
        return f"({''.join(hosts)})".encode()
