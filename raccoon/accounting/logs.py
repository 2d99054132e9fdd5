"""Reading accounting logs, plain or gzipped, a line at a time. A damaged line is reported, and the rest is read."""

import gzip
import io
import os
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from raccoon.accounting.records import Record, parse_record
from raccoon.accounting.runs import Run, run_of
from raccoon.model.errors import RaccoonError
from raccoon.model.text import counted

MAX_LINE_CHARACTERS = 16 * 1024 * 1024
MOST_FAULTS_NAMED = 100
STANDARD_INPUT = "-"
_LINES_PER_STEP = 2_000


class Entry(NamedTuple):
    file: str | None
    line: int | None
    record: Record
    run: Run | None


def log_files(paths: Sequence[str]) -> list[str]:
    """A folder stands for the files in it. A file that is named twice is read once."""
    found: dict[object, str] = {}
    for path in paths:
        if path == STANDARD_INPUT:
            found[path] = path
            continue
        files = [path]
        if os.path.isdir(path):
            files = sorted(item.path for item in os.scandir(path) if item.is_file() and item.name[0] != ".")
            if not files:
                raise RaccoonError(f"there are no files in {path}; name the logs, or the folder that holds them")
        for file in files:
            status = os.stat(file)
            found.setdefault((status.st_dev, status.st_ino), file)
    return list(found.values())


class LogReader:
    """`advance` is told how many more bytes of the files have been read."""

    def __init__(self, warn: Callable[[str], None], advance: Callable[[int], None]) -> None:
        self._warn, self._advance = warn, advance
        self.damaged_lines = 0
        self.failed_files = 0

    def read(self, paths: Iterable[str]) -> Iterator[Entry]:
        for path in paths:
            try:
                with open(sys.stdin.fileno() if path == STANDARD_INPUT else path, "rb") as file:
                    yield from self._entries(path, self._lines(file))
            except (OSError, EOFError, zlib.error) as error:
                self.failed_files += 1
                self._warn(f"{path} could not be read to its end: {getattr(error, 'strerror', None) or error}")

    def _lines(self, file: io.BufferedReader) -> Iterator[str]:
        source = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
        text = io.TextIOWrapper(source, encoding="utf-8-sig", errors="surrogateescape")
        count = told = 0
        while line := text.readline(MAX_LINE_CHARACTERS + 1):
            rest = line
            while len(rest) > MAX_LINE_CHARACTERS and not rest.endswith("\n"):
                rest = text.readline(MAX_LINE_CHARACTERS + 1)
            yield line
            count += 1
            if count % _LINES_PER_STEP == 0 and file.seekable():
                self._advance(file.tell() - told)
                told = file.tell()
        if file.seekable():
            self._advance(file.tell() - told)

    def _entries(self, path: str, lines: Iterable[str]) -> Iterator[Entry]:
        good = damaged = 0
        for number, line in enumerate(lines, 1):
            try:
                if len(line) > MAX_LINE_CHARACTERS:
                    raise RaccoonError(f"it is over the limit of {MAX_LINE_CHARACTERS:,} characters")
                if not (line := line.strip()):
                    continue
                record = parse_record(line)
                entry = Entry(path, number, record, run_of(record))
            except RaccoonError as error:
                damaged += 1
                self.damaged_lines += 1
                if damaged <= MOST_FAULTS_NAMED:
                    self._warn(f"{path}, line {number} is left out: {error}")
            else:
                good += 1
                yield entry
        if damaged > MOST_FAULTS_NAMED:
            self._warn(f"{path}: {counted(damaged, 'line')} left out in all")
        if damaged and not good:
            self.failed_files += 1
            self._warn(f"{path} holds no PBS accounting record; a log must be UTF-8 text, plain or gzipped")
