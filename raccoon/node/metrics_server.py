"""Answers Supermon's requests with this machine's figures. It only reads, so anyone may ask."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from twisted.internet.interfaces import IHalfCloseableProtocol
from twisted.internet.protocol import Factory
from twisted.protocols.basic import LineReceiver
from zope.interface import classImplements  # type: ignore[import-untyped]

from raccoon.metrics.atoms import to_atom
from raccoon.node.sampler import category, sample

MAX_REQUEST_BYTES = 256
MAX_CONNECTIONS = 64
IDLE_SECONDS = 600
# However often clients ask, the machine is measured no more often than this.
_FRESH_SECONDS = 0.05

Names = Callable[[], Sequence[str]]
Report = Callable[[str], Mapping[str, Sequence[str]]]


class _Client(LineReceiver):
    delimiter = b"\n"
    MAX_LENGTH = MAX_REQUEST_BYTES
    transport: Any

    def __init__(self, server: "_Server") -> None:
        self._server = server

    def connectionMade(self) -> None:
        # A client that does not read its replies is not read from either, so they cannot pile up.
        self.transport.registerProducer(self, True)
        self._idle = self.transport.reactor.callLater(IDLE_SECONDS, self.transport.abortConnection)
        self._server.admit(self)

    def lineReceived(self, line: bytes) -> None:
        request = line.strip()
        if request in (b"S", b"#"):
            self._idle.reset(IDLE_SECONDS)
            self._server.admit(self)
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
        if self._idle.active():
            self._idle.cancel()
        self._server.clients.pop(self, None)


classImplements(_Client, IHalfCloseableProtocol)


class _Server(Factory[Any]):
    noisy = False

    def __init__(self, names: Names, report: Report) -> None:
        self._names, self._report = names, report
        self._sample, self._sampled_at = "", -float("inf")
        self.clients: dict[_Client, None] = {}  # the one that has been idle longest comes first

    def buildProtocol(self, addr: Any) -> _Client:
        return _Client(self)

    def admit(self, client: _Client) -> None:
        """The longest idle makes room, so that connections left open cannot shut the master out."""
        self.clients.pop(client, None)
        self.clients[client] = None
        if len(self.clients) > MAX_CONNECTIONS:
            oldest = next(iter(self.clients))
            del self.clients[oldest]
            oldest.transport.abortConnection()

    def reply(self) -> bytes:
        if time.monotonic() - self._sampled_at > _FRESH_SECONDS:
            self._sample, self._sampled_at = sample(), time.monotonic()
        hosts = (
            f"({to_atom(name)} ({self._sample}{category('raccoon', self._report(name))}))" for name in self._names()
        )
        return f"({''.join(hosts)})".encode()


def metrics_factory(names: Names, report: Report) -> Factory[Any]:
    """Serves the same figures under each of the names, with `report(name)` as that host's `raccoon` category."""
    return _Server(names, report)
