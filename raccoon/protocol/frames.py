"""What bpsh and its step tell each other. SSH alone would split arguments again, and lose signals and their status."""

import json
import os
import select
import struct
import threading
from collections.abc import Iterator
from enum import IntEnum
from typing import Any, NamedTuple

CHUNK_BYTES = 65536
# The most input that bpsh sends ahead of the program's reading it, so that a signal never waits behind input.
WINDOW_CHUNKS = 16
_HEADER = struct.Struct("!BI")


class Kind(IntEnum):
    # To the step.
    LAUNCH = 1
    STDIN = 2  # empty at the end
    SIGNAL = 3
    RESIZE = 4
    # From it.
    STARTED = 11
    STDOUT = 12
    STDERR = 13
    TAKEN = 14  # a chunk of input
    EXIT = 15  # the status, or minus the signal
    REFUSED = 16


class Launch(NamedTuple):
    argv: list[str]
    environment: dict[str, str]
    workdir: str
    umask: int
    lease: str = ""
    node: str = ""  # none for the master, where no lease is needed
    folder: str = ""  # the job's folder where bpsh runs; paths in it are changed to the node's copy
    merged: bool = False  # output and errors go to one place, so one pipe keeps their order
    files: tuple[str | None, ...] = (None, None, None)  # on the node, in place of the three streams
    terminal: tuple[list[Any], tuple[int, int]] | None = None  # its modes and size
    private_temporary_files: bool = False  # for Open MPI, whose daemons clash on local nodes


class Sender:
    """For any thread."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._lock = threading.Lock()

    def send(self, kind: Kind, data: bytes = b"") -> bool:
        """Whether the other end is still there."""
        try:
            with self._lock:
                write_all(self._descriptor, _HEADER.pack(kind, len(data)) + data)
        except OSError:
            return False
        return True

    def send_value(self, kind: Kind, value: object) -> bool:
        return self.send(kind, json.dumps(value).encode())


class Decoder:
    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> Iterator[tuple[int, bytes]]:
        self._buffer += data
        while len(self._buffer) >= _HEADER.size:
            kind, length = _HEADER.unpack_from(self._buffer)
            end = _HEADER.size + length
            if len(self._buffer) < end:
                return
            body = bytes(self._buffer[_HEADER.size : end])
            del self._buffer[:end]
            yield kind, body


def read_chunk(descriptor: int, most_bytes: int = CHUNK_BYTES) -> bytes:
    """A broken connection, or a terminal whose other side has closed, is an end like any other."""
    while True:
        try:
            return os.read(descriptor, most_bytes)
        except BlockingIOError:
            select.select([descriptor], [], [])
        except OSError:
            return b""


def write_all(descriptor: int, data: bytes) -> None:
    view = memoryview(data)
    while view:
        try:
            view = view[os.write(descriptor, view) :]
        except BlockingIOError:
            # Another program that shares the stream has made it non-blocking.
            select.select([], [descriptor], [])
