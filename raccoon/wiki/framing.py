"""A message is eight decimal digits, a newline, and that many bytes. Maui never half-closes, so the length decides."""

import re

from raccoon.model.errors import Fault, RaccoonError

# Maui builds its longest request, a STARTJOB, in a buffer of half this size.
MAX_REQUEST_BYTES = 128 * 1024
_HEADER_BYTES = 9
_HEADER_SO_FAR = re.compile(rb"[0-9]{0,8}|[0-9]{8}\n")


def frame(body: bytes) -> bytes:
    return b"%08d\n%s" % (len(body), body)


class FrameReader:
    """Collects the one message of a connection, however it is split."""

    def __init__(self) -> None:
        self._received = bytearray()

    def feed(self, data: bytes) -> bytes | None:
        """The body, once it is whole. A bad header is refused at its first bad byte."""
        self._received += data
        header = bytes(self._received[:_HEADER_BYTES])
        if not _HEADER_SO_FAR.fullmatch(header):
            raise RaccoonError("a message must start with eight digits and a newline", Fault.BAD_CALL)
        if len(header) < _HEADER_BYTES:
            return None
        size = int(header)
        if size > MAX_REQUEST_BYTES:
            raise RaccoonError(f"the message is over the limit of {MAX_REQUEST_BYTES} bytes", Fault.OVER_LIMIT)
        end = _HEADER_BYTES + size
        return bytes(self._received[_HEADER_BYTES:end]) if len(self._received) >= end else None
