"""Unix sockets at paths of any length, and who is at their other end."""

import contextlib
import os
import socket
import struct
from collections.abc import Iterator
from typing import NamedTuple


class Peer(NamedTuple):
    pid: int
    uid: int
    gid: int


@contextlib.contextmanager
def short_address(path: str | os.PathLike[str]) -> Iterator[str]:
    # An address holds 107 bytes, which a deep home folder exceeds.
    folder, name = os.path.split(path)
    descriptor = os.open(folder, os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{descriptor}/{name}"
    finally:
        os.close(descriptor)


def listen(path: str | os.PathLike[str], mode: int) -> socket.socket:
    """Replace whatever is at `path` with a listening socket."""
    with contextlib.ExitStack() as on_error, short_address(path) as address:
        listener = on_error.enter_context(socket.socket(socket.AF_UNIX))
        with contextlib.suppress(FileNotFoundError):
            os.unlink(address)
        listener.bind(address)
        os.chmod(address, mode)
        listener.listen(socket.SOMAXCONN)
        on_error.pop_all()
    return listener


def connect(path: str | os.PathLike[str], timeout_seconds: float | None = None) -> socket.socket:
    with contextlib.ExitStack() as on_error, short_address(path) as address:
        connection = on_error.enter_context(socket.socket(socket.AF_UNIX))
        connection.settimeout(timeout_seconds)
        connection.connect(address)
        on_error.pop_all()
    return connection


def peer_of(connection: socket.socket) -> Peer:
    """The kernel's word on the other end, which no client can forge."""
    layout = struct.Struct("iII")
    return Peer(*layout.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, layout.size)))
