"""Handing an interactive job's terminal to its user.

The user's command gets the master side itself, sets its size and modes, and answers with one byte. It keeps the
socket open, and closing it is a hang-up.
"""

import contextlib
import os
import selectors
import socket
from collections.abc import Callable

from raccoon.shepherd.records import TERMINAL
from raccoon.system import sockets


class Terminal:
    def __init__(
        self,
        folder: str,
        uid: int,
        selector: selectors.BaseSelector,
        on_ready: Callable[[int], None],
        on_hang_up: Callable[[], None],
    ) -> None:
        self._uid, self._selector = uid, selector
        self._on_ready, self._on_hang_up = on_ready, on_hang_up
        self._slave: int | None = None
        self._listener = sockets.listen(f"{folder}/{TERMINAL}", 0o600)
        os.chown(f"{folder}/{TERMINAL}", uid, -1)
        selector.register(self._listener, selectors.EVENT_READ, self._accept)

    def _accept(self) -> None:
        client, _ = self._listener.accept()
        if sockets.peer_of(client).uid != self._uid:
            client.close()
            return
        self._selector.unregister(self._listener)
        self._listener.close()
        master, self._slave = os.openpty()
        os.fchown(self._slave, self._uid, -1)
        with contextlib.suppress(OSError):
            socket.send_fds(client, [b"T"], [master])
        os.close(master)
        self._selector.register(client, selectors.EVENT_READ, lambda: self._read(client))

    def _read(self, client: socket.socket) -> None:
        try:
            present = bool(client.recv(4096))
        except OSError:
            present = False
        if not present:
            self._selector.unregister(client)
            client.close()
            self._on_hang_up()
        elif self._slave is not None:
            self._on_ready(self._slave)
            os.close(self._slave)
            self._slave = None
