"""The connections of a port that anyone may reach, bounded in number and in time. Belongs to the reactor."""

from typing import Any


class Connections:
    """Holds Twisted transports. The oldest makes room, so that clients that do nothing cannot shut the others out."""

    def __init__(self, reactor: Any, limit: int) -> None:
        self._reactor, self._limit = reactor, limit
        self._deadlines: dict[Any, Any] = {}  # oldest first

    def __contains__(self, transport: Any) -> bool:
        return transport in self._deadlines

    def allow(self, transport: Any, seconds: float) -> None:
        """It is dropped after this long. One that is allowed again counts as new."""
        self.forget(transport)
        self._deadlines[transport] = self._reactor.callLater(seconds, self._drop, transport)
        if len(self._deadlines) > self._limit:
            self._drop(next(iter(self._deadlines)))

    def forget(self, transport: Any) -> None:
        """Call when the connection is lost."""
        if (deadline := self._deadlines.pop(transport, None)) and deadline.active():
            deadline.cancel()

    def _drop(self, transport: Any) -> None:
        self.forget(transport)
        transport.abortConnection()
