"""Reading workload traces in the Standard Workload Format, plain or gzipped."""

import gzip
import re
import zlib
from collections.abc import Iterable
from typing import NamedTuple

from raccoon.model.errors import RaccoonError

_FIELDS = 18
_MAX_LINE_CHARACTERS = 65_536
_MAX_VALUE = 10**12
_HEADER = re.compile(r";\s*(MaxProcs|MaxNodes|UnixStartTime):\s*([0-9]{1,12})\b")


class Record(NamedTuple):
    submitted_at: int  # seconds from the start of the trace
    run_seconds: int  # cut at the limit
    processors: int
    wall_seconds: int
    user: int  # each of these is -1 if unknown
    group: int
    queue: int


class Trace(NamedTuple):
    records: list[Record]  # by submit time, and then in the file's order
    unusable: int  # left out for want of a run time, a size or a limit
    processors: int  # by the header, or 0
    began_at: int  # Unix time by the header, or 0


def read_trace(path: str) -> Trace:
    try:
        with open(path, "rb") as file:
            source = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
            lines = iter(lambda: source.readline(_MAX_LINE_CHARACTERS), b"")
            return _parse(path, (line.decode("utf-8-sig", "replace") for line in lines))
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise RaccoonError(f"{path} is damaged or cut short: {error}") from None


def _parse(path: str, lines: Iterable[str]) -> Trace:
    header: dict[str, int] = {}
    records, unusable = [], 0
    for number, line in enumerate(map(str.strip, lines), 1):
        if match := _HEADER.match(line):
            header[match[1]] = int(match[2])
        elif line and not line.startswith(";"):
            record = _record(line, f"{path}, line {number}")
            if record.submitted_at >= 0 and min(record.run_seconds, record.processors) > 0:
                records.append(record)
            else:
                unusable += 1
    records.sort(key=lambda record: record.submitted_at)
    return Trace(records, unusable, header.get("MaxProcs") or header.get("MaxNodes", 0), header.get("UnixStartTime", 0))


def _record(line: str, place: str) -> Record:
    words = line.partition(";")[0].split()
    if len(words) < _FIELDS:
        raise RaccoonError(f"{place}: a job in the Standard Workload Format has {_FIELDS} numbers, not {len(words)}")
    values = []
    for field in (2, 4, 5, 8, 9, 12, 13, 15):
        try:
            values.append(round(float(words[field - 1])))
            if abs(values[-1]) > _MAX_VALUE:
                raise OverflowError
        except (ValueError, OverflowError):
            raise RaccoonError(f"{place}: field {field}, {words[field - 1][:40]!r}, is not a usable number") from None
    submitted_at, ran, allocated, requested, limit, *who = values
    return Record(submitted_at, min(ran, limit), requested if requested > 0 else allocated, limit, *who)
