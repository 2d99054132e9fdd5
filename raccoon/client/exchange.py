"""One HTTP request and its answer, with the daemon alone. Internal.

`http.client` would slow every command down, since it imports the mail and TLS packages.
"""

import contextlib
import socket
from collections.abc import Callable


class Exchange:
    """Keeps its connection from one request to the next. Every failure is an OSError."""

    def __init__(self, connect: Callable[[], socket.socket]) -> None:
        self._connect = connect
        self._socket: socket.socket | None = None

    @property
    def is_open(self) -> bool:
        return self._socket is not None

    def close(self) -> None:
        if self._socket is not None:
            self._socket.close()
        self._socket = None

    def ask(self, verb: str, path: str, body: bytes) -> bytes:
        self._socket = connection = self._socket or self._connect()
        head = f"{verb} {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
        try:
            # A daemon that refuses the connection has left its reason to be read.
            with contextlib.suppress(BrokenPipeError):
                connection.sendall(head.encode() + body)
            headers, answer = _read_answer(connection)
        except BaseException:
            self.close()
            raise
        if headers.get(b"connection") == b"close":
            self.close()
        return answer


def _read_answer(connection: socket.socket) -> tuple[dict[bytes, bytes], bytes]:
    """The daemon gives every answer a length, and says everything else in the body."""
    with connection.makefile("rb") as stream:
        headers = {}
        while (line := stream.readline()).endswith(b"\n") and line.strip():
            name, _, value = line.lower().partition(b":")
            headers[name] = value.strip()
        length = headers.get(b"content-length", b"")
        if line != b"\r\n" or not length.isdigit() or len(answer := stream.read(int(length))) < int(length):
            raise ConnectionResetError("the answer was cut short")
    return headers, answer
