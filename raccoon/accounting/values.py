"""Numbers, times, sizes and host lists as accounting records spell them."""

import re

from raccoon.model.errors import RaccoonError

_WHOLE = re.compile(r"-?[0-9]{1,15}")
_DURATION = re.compile(r"(?:(?:([0-9]{1,6}):)?([0-9]{1,12}):([0-9]{2}):([0-9]{2})|([0-9]{1,15}))(?:\.[0-9]+)?")
_SIZE = re.compile(r"([0-9]{1,20})([kmgtp]?)([bw]?)")
_SLOTS = re.compile(r"([0-9]{1,9})(?:-([0-9]{1,9})|\*([0-9]{1,9}))?")
_WORD_BYTES = 8


def _not(text: str, expected: str) -> RaccoonError:
    return RaccoonError(f"{text[:40]!r} is not {expected}")


def whole(text: str) -> int:
    if not _WHOLE.fullmatch(text):
        raise _not(text, "a whole number")
    return int(text)


def seconds(text: str) -> int:
    match = _DURATION.fullmatch(text)
    if match is None:
        raise _not(text, "seconds or HH:MM:SS")
    days, hours, minutes, rest, plain = match.groups()
    return int(plain) if plain else int(days or 0) * 86400 + int(hours) * 3600 + int(minutes) * 60 + int(rest)


def format_seconds(count: float) -> str:
    minutes, rest = divmod(round(count), 60)
    return f"{minutes // 60:02}:{minutes % 60:02}:{rest:02}"


def size_parts(text: str) -> tuple[int, str]:
    """The number, and a unit of two letters or `b` or `w`."""
    match = _SIZE.fullmatch(text.lower())
    if match is None:
        raise _not(text, "a size")
    return int(match[1]), match[2] + (match[3] or "b")


def size_bytes(text: str) -> int:
    number, unit = size_parts(text)
    return (number << 10 * " kmgtp".index(unit[:-1] or " ")) * (_WORD_BYTES if unit[-1] == "w" else 1)


def format_kilobytes(size: int) -> str:
    return f"{-(-size // 1024)}kb"


def hosts(text: str) -> list[tuple[str, str]]:
    """Each host of `n0/0+n1/0-3,6+n2/0*8` with its slots, which are empty where it names none."""
    return [(host, slots) for host, _, slots in (part.partition("/") for part in text.split("+"))]


def slot_count(text: str) -> int:
    """How many processors a host list names."""
    count = 0
    for _, slots in hosts(text):
        for part in (slots or "0").split(","):
            match = _SLOTS.fullmatch(part)
            if match is None or (match[2] and int(match[2]) < int(match[1])):
                raise _not(part, "a list of processors")
            count += int(match[2]) - int(match[1]) + 1 if match[2] else int(match[3] or 1)
    return count
