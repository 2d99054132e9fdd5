"""One line of a PBS accounting log: `MM/DD/YYYY HH:MM:SS;type;id;message`.

Report tools split a line at blanks and semicolons, and know no quoting. So in what Raccoon writes, each byte of a
character that could mislead them stands as `\\xNN`, and reading turns it back.
"""

import contextlib
import re
import time
from collections.abc import Mapping
from datetime import datetime
from typing import NamedTuple

from raccoon.model.errors import RaccoonError
from raccoon.model.text import from_bytes, to_bytes

_STAMP = r"([0-9]{2})/([0-9]{2})/([0-9]{4}) ([0-9]{2}:[0-9]{2}:[0-9]{2})"
_HEAD = re.compile(rf"{_STAMP};([A-Za-z]);([^;]+);")
_KEY = re.compile(r"[A-Za-z_][\w.-]{0,255}=", re.ASCII)
_WORD = re.compile(r"""[^ =]+=(?:"[^"]*"|'[^']*')(?= |$)|[^ ]+""")
_ESCAPE = re.compile(rb"\\x([0-9a-f]{2})")
_UNSAFE = frozenset(" ;\"'\\")


class Record(NamedTuple):
    time: str  # ISO 8601, in the local time of whoever wrote it
    type: str
    id: str
    fields: dict[str, str]
    text: str | None


def parse_record(line: str) -> Record:
    head = _HEAD.match(line)
    if head is None:
        raise RaccoonError(f"expected MM/DD/YYYY HH:MM:SS;type;id;message, not {line[:60]!r}")
    month, day, year, clock, kind, job_id = head.groups()
    moment, message = f"{year}-{month}-{day}T{clock}", line[head.end() :].strip()
    try:
        datetime.fromisoformat(moment)
    except ValueError:
        raise RaccoonError(f"there is no such time as {line[:19]}, read as month/day/year") from None
    if "\0" in line or (";" in message and _HEAD.search(line, 1)):
        raise RaccoonError("the record was cut short, and something else follows it on its line")
    if not _KEY.match(message):
        return Record(moment, kind, job_id, {}, message or None)
    fields = _fields(message)
    if "\\x" in message:
        fields = {key: _unescape(value) for key, value in fields.items()}
    return Record(moment, kind, job_id, fields, None)


def _fields(message: str) -> dict[str, str]:
    if '"' not in message and "'" not in message and "=-L " not in message:
        # Nearly every line is plain pairs, which splitting reads far faster than the loop below.
        with contextlib.suppress(ValueError):
            return dict([word.split("=", 1) for word in message.split(" ")])
    pairs: list[list[str]] = []
    for word in _WORD.findall(message):
        # TORQUE leaves blanks unquoted, even in a value such as `-L tasks=1 -L tasks=2`.
        if _KEY.match(word) and not (pairs and pairs[-1][0].startswith("Resource_Request") and pairs[-1][-1] == "-L"):
            pairs.append(word.split("=", 1))
        else:
            pairs[-1].append(word)
    return {key: _unquote(" ".join(words)) for key, *words in pairs}


def _unquote(value: str) -> str:
    return value[1:-1] if len(value) > 1 and value[0] == value[-1] and value[0] in "\"'" else value


def _unescape(text: str) -> str:
    return from_bytes(_ESCAPE.sub(lambda match: bytes([int(match[1], 16)]), to_bytes(text)))


def _escape(text: str) -> str:
    if text.isprintable() and _UNSAFE.isdisjoint(text):
        return text
    return "".join(
        char if char.isprintable() and char not in _UNSAFE else "".join(f"\\x{byte:02x}" for byte in to_bytes(char))
        for char in text
    )


def format_fields(fields: Mapping[str, object]) -> str:
    """Those that are None or empty are left out."""
    given = ((key, str(value)) for key, value in fields.items() if value not in (None, ""))
    return " ".join(f"{key}={_escape(value)}" for key, value in given)


def format_line(at: float, kind: str, job_id: str, message: str) -> str:
    return f"{time.strftime('%m/%d/%Y %H:%M:%S', time.localtime(at))};{kind};{job_id};{message}"


def type_of(line: str) -> str:
    """Of a line that Raccoon wrote."""
    return line[20]


def file_name(line: str) -> str:
    """The daily file that a line of Raccoon's belongs in."""
    return line[6:10] + line[:2] + line[3:5]


def for_each_task(line: str, tasks: str) -> list[str]:
    """A line about the array `12[]` as a line for each of the tasks `1,2,3`; without tasks, the line itself."""
    if not tasks:
        return [line]
    before, _, after = line.partition("[]")
    return [f"{before}[{task}]{after}" for task in tasks.split(",")]
