"""The connection to one shepherd. Its bytes move on the reactor; its news is posted to the wiki thread."""

# mypy: allow-untyped-calls

import json
import socket
from collections.abc import Callable

from twisted.internet.protocol import connectionDone
from twisted.protocols.basic import LineOnlyReceiver
from twisted.python.failure import Failure

from raccoon.daemon.adoption import adopt
from raccoon.daemon.core import Core
from raccoon.shepherd import records


class ShepherdLink(LineOnlyReceiver):
    delimiter = b"\n"

    def __init__(
        self, core: Core, connection: socket.socket, on_started: Callable[[float], None], on_closed: Callable[[], None]
    ) -> None:
        self._core, self._on_started, self._on_closed = core, on_started, on_closed
        self._sent: records.Orders | None = None
        core.reactor.callFromThread(self._adopt, connection)

    def order(self, orders: records.Orders) -> None:
        """Called on the wiki thread."""
        if orders != self._sent:
            self._sent = orders
            self._core.reactor.callFromThread(self._write, records.encode(orders))

    def repeat_orders(self) -> None:
        """The shepherd answers with the start time."""
        if self._sent is not None:
            self._core.reactor.callFromThread(self._write, records.encode(self._sent))

    def _adopt(self, connection: socket.socket) -> None:
        try:
            adopt(self._core.reactor, connection, self)
        except OSError:
            self._core.wiki.post(self._on_closed)

    def _write(self, data: bytes) -> None:
        if self.transport is not None:
            self.sendLine(data.rstrip())

    def lineReceived(self, line: bytes) -> None:
        self._core.wiki.post(self._on_started, json.loads(line)["started_at"])

    def connectionLost(self, reason: Failure = connectionDone) -> None:
        self._core.wiki.post(self._on_closed)
