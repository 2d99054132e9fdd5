"""The checksum envelope: `CK=<16 hex digits> TS=<time> AUTH=<user> DT=<payload>`.

The checksum is four Feistel rounds over a CRC of the text and a key. The rounds can be undone, which gives the key
back: it is no protection, and a reply can be sealed with the key that the request came with.
"""

import binascii
import re

from raccoon.model.errors import Fault, RaccoonError

_WORD = 0xFFFFFFFF
_ROUNDS = ((0xCBA4E531, 0x12BE4590), (0x537158EB, 0xAB54CE58), (0x145CDC3C, 0x6954C7A6), (0x0D3FDEB2, 0x15A2CA46))
_ENVELOPE = re.compile(rb"CK=([0-9a-f]{16}) (TS=[0-9]{1,20} AUTH=\S* DT=(.*))", re.DOTALL)


def _mix(word: int, first: int, second: int) -> int:
    high, low = divmod(word ^ first, 1 << 16)
    square = (low * low - high * high - 1) & _WORD
    swapped = (square >> 16 | square << 16) & _WORD
    return ((swapped ^ second) + high * low) & _WORD


def checksum(text: bytes, key: int) -> bytes:
    left, right = binascii.crc_hqx(text, 0), key
    for constants in _ROUNDS:
        left, right = right, left ^ _mix(right, *constants)
    return b"%08x%08x" % (left, right)


def seal(payload: bytes, key: int | None, now: float) -> bytes:
    """Without a key, the payload goes bare."""
    if key is None:
        return payload
    text = b"TS=%d AUTH=raccoon DT=%s" % (now, payload)
    return b"CK=%s %s" % (checksum(text, key), text)


def unseal(body: bytes) -> tuple[bytes, int | None]:
    """The payload, and the key that sealed it, which is None for a bare one."""
    if not body.startswith(b"CK="):
        return body, None
    match = _ENVELOPE.fullmatch(body)
    if match is None:
        raise RaccoonError("the envelope is not CK=<16 hex digits> TS=<time> AUTH=<user> DT=<payload>", Fault.BAD_CALL)
    left, right = divmod(int(match[1], 16), 1 << 32)
    for constants in reversed(_ROUNDS):
        left, right = right ^ _mix(left, *constants), left
    if left != binascii.crc_hqx(match[2], 0):
        raise RaccoonError("the checksum does not match the message", Fault.BAD_CALL)
    return match[3], right
