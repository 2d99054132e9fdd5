"""What bpsh and its step tell each other. SSH alone would split arguments again, and lose signals and their status.

The step sends `ssh.GREETING`, and bpsh answers with the same and a LAUNCH frame. What either end reads before the
greeting is not for it: it comes from a shell's start-up file, or was meant for one.
"""

import json
import os
import select
import struct
import threading
from collections.abc import Iterator
from enum import IntEnum
from typing import Any, NamedTuple

from raccoon.model.program import Program
from raccoon.protocol.ssh import GREETING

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
    program: Program
    lease: str = ""  # the job's tag
    node: str = ""  # none for the master, where no lease is needed
    merged: bool = False  # output and errors go to one place, so one pipe keeps their order
    terminal: tuple[list[Any], tuple[int, int]] | None = None  # its modes and size
    private_temporary_files: bool = False  # for Open MPI, whose daemons clash on local nodes
    version: int = 2


class Sender:
    """For any thread."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._lock = threading.Lock()

    def send(self, kind: Kind, data: bytes = b"") -> bool:
        return self.send_bytes(_HEADER.pack(kind, len(data)) + data)

    def send_bytes(self, data: bytes) -> bool:
        """Returns whether the other end is still there."""
        try:
            with self._lock:
                write_all(self._descriptor, data)
        except OSError:
            return False
        return True

    def send_value(self, kind: Kind, value: object) -> bool:
        return self.send(kind, json.dumps(value).encode())


class Decoder:
    def __init__(self) -> None:
        self._buffer = bytearray()
        self.is_greeted = False

    def feed(self, data: bytes) -> Iterator[tuple[int, bytes]]:
        self._buffer += data
        if not self.is_greeted:
            before, greeting, after = self._buffer.partition(GREETING)
            self._buffer, self.is_greeted = after if greeting else before[-len(GREETING) :], bool(greeting)
        while self.is_greeted and len(self._buffer) >= _HEADER.size:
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
