"""Accounting records as rows."""

import contextlib
import sqlite3
from collections.abc import Iterable
from typing import NamedTuple

# A page is what one step of a thread takes on, so it is bounded in size as well as in rows.
_PAGE_ROWS = 1_000
_PAGE_CHARACTERS = 200_000


class Row(NamedTuple):
    serial: int
    at: float
    line: str
    tasks: str


def add(db: sqlite3.Connection, at: float, entries: Iterable[tuple[str, str]], above: int) -> None:
    """Entries are lines with their tasks. Their serials exceed `above`, even in an emptied or restored table."""
    db.executemany(
        "INSERT INTO accounting VALUES (max(?, coalesce((SELECT max(serial) FROM accounting), 0)) + 1, ?, ?, ?)",
        ((above, at, line, tasks) for line, tasks in entries),
    )


def _page(db: sqlite3.Connection, clauses: str, *values: object) -> list[Row]:
    rows, size = [], 0
    with contextlib.closing(db.execute(f"SELECT * FROM accounting {clauses} LIMIT {_PAGE_ROWS}", values)) as cursor:
        for row in map(Row._make, cursor):
            rows.append(row)
            size += len(row.line) + len(row.tasks)
            if size > _PAGE_CHARACTERS:
                break
    return rows


def page_after(db: sqlite3.Connection, serial: int) -> list[Row]:
    return _page(db, "WHERE serial > ? ORDER BY serial", serial)


def page_by_time(db: sqlite3.Connection, after: tuple[float, int], until: float) -> list[Row]:
    """`after` is the time and serial of the last row seen."""
    return _page(db, "WHERE (at, serial) > (?, ?) AND at < ? ORDER BY at, serial", *after, until)


def remove_older(db: sqlite3.Connection, before: float, last_serial: int, limit: int) -> int:
    return db.execute(
        "DELETE FROM accounting WHERE serial IN (SELECT serial FROM accounting INDEXED BY accounting_by_time"
        " WHERE at < ? AND serial <= ? LIMIT ?)",
        (before, last_serial, limit),
    ).rowcount
