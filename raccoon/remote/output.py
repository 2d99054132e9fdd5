"""Putting several nodes' output on one stream."""

from typing import NamedTuple

from raccoon.protocol.frames import write_all

_DIVIDER = b"-" * 72


class Layout(NamedTuple):
    whole_lines: bool = False
    prefix: bool = False
    sequential: bool = False
    dividers: bool = False
    buffer_bytes: int = 4096  # a longer line is passed on in pieces


class Stream:
    """One node's output or errors."""

    def __init__(self, descriptor: int, number: int, layout: Layout) -> None:
        self._descriptor, self._layout = descriptor, layout
        self._prefix = b"%d: " % number if layout.prefix else b""
        self._partial = b""
        self._at_line_start = True

    def write(self, data: bytes) -> None:
        if not (self._layout.whole_lines or self._prefix):
            write_all(self._descriptor, data)
            return
        whole, newline, self._partial = (self._partial + data).rpartition(b"\n")
        self._emit(whole + newline)
        if len(self._partial) >= self._layout.buffer_bytes:
            self._emit(self._partial)
            self._partial = b""

    def close(self) -> None:
        # Otherwise the next node's prefix would follow on the same line.
        unended = self._prefix and (self._partial or not self._at_line_start)
        self._emit(self._partial + (b"\n" if unended else b""))

    def _emit(self, data: bytes) -> None:
        if data:
            body = data[:-1].replace(b"\n", b"\n" + self._prefix) + data[-1:]
            write_all(self._descriptor, self._prefix * self._at_line_start + body)
            self._at_line_start = data.endswith(b"\n")


def divider(number: int) -> bytes:
    return b"%d %s\n" % (number, _DIVIDER)
