"""Joins standard input and output to a daemon's socket. Run over SSH, it calls the daemon as the user who logged in.

python -m raccoon.protocol.relay HOME master|node
"""

import contextlib
import os
import socket
import sys
import threading

from raccoon import instance
from raccoon.protocol import node_socket, ssh
from raccoon.system import sockets

_CHUNK_BYTES = 65536


def relay(home: str, daemon: str) -> None:
    path = (
        instance.at(home).socket if daemon == "master" else f"{node_socket.folder(home, False)}/{node_socket.CONTROL}"
    )
    try:
        connection = sockets.connect(path)
    except OSError as error:
        print(f"the {daemon} daemon does not answer at {path}: {error.strerror}", file=sys.stderr)
        sys.exit(os.EX_TEMPFAIL if os.path.exists(instance.at(home).up_marker) else os.EX_UNAVAILABLE)

    def upward() -> None:
        with contextlib.suppress(OSError):
            while data := os.read(0, _CHUNK_BYTES):
                connection.sendall(data)
            connection.shutdown(socket.SHUT_RDWR)

    threading.Thread(target=upward, daemon=True).start()
    with contextlib.suppress(OSError):
        data = ssh.GREETING
        while data:
            data = data[os.write(1, data) :] or connection.recv(_CHUNK_BYTES)


if __name__ == "__main__":
    relay(*sys.argv[1:])
