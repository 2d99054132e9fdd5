"""The shepherd's end of its control socket, on which the node daemon sends a Control and reads a Status."""

import contextlib
import selectors
import socket

from raccoon.execution.records import Control, Status
from raccoon.protocol import records


class DaemonConnections:
    """The connections from the node daemon, which makes a new one each time that it starts."""

    def __init__(self, listener: socket.socket, selector: selectors.BaseSelector) -> None:
        self._listener, self._selector = listener, selector
        self._buffers: dict[socket.socket, bytearray] = {}
        self._told: Status | None = None
        self.controls: list[Control] = []
        selector.register(listener, selectors.EVENT_READ, self._accept)

    def first_control(self) -> Control | None:
        """Wait for the orders of the daemon that asked for this shepherd. None if it died first."""
        self._accept()
        while self._buffers and not self.controls:
            self._read(next(iter(self._buffers)))
        return self.controls[0] if self.controls else None

    def _accept(self) -> None:
        daemon, _ = self._listener.accept()
        self._buffers[daemon] = bytearray()
        self._selector.register(daemon, selectors.EVENT_READ, lambda: self._read(daemon))

    def _read(self, daemon: socket.socket) -> None:
        try:
            data = daemon.recv(65536)
        except OSError:
            data = b""
        self._buffers[daemon] += data
        if b"\n" in data:
            *lines, self._buffers[daemon] = self._buffers[daemon].split(b"\n")
            self.controls += [records.from_line(Control, bytes(line)) for line in lines]
            self._told = None
        elif not data:
            self._selector.unregister(daemon)
            del self._buffers[daemon]
            daemon.close()

    def tell(self, status: Status) -> None:
        # The start time is worked out afresh each time, and so differs a little.
        gist = status._replace(started_at=status.started_at and 1.0)
        if gist != self._told:
            self._told = gist
            for daemon in self._buffers:
                # A daemon that is stopped must not stop the shepherd too. It reads `exit` in the end.
                with contextlib.suppress(OSError):
                    daemon.send(records.to_line(status), socket.MSG_DONTWAIT)
