"""Opening, migrating, writing and copying the database.

Format N is reached by running the files in `schema/N/` in the order of their names. A released folder never changes.
"""

import contextlib
import json
import os
import sqlite3
from collections.abc import Iterator
from pathlib import Path

from raccoon.model.errors import Fault, RaccoonError

FORMAT = 2
DAMAGED = "the database is damaged; with the daemon stopped, `raccoon backup --restore DIR` brings back a backup"
_SCHEMA = Path(__file__).with_name("schema")
# The columns of JSON that can be long enough to spill into overflow pages.
_LONG_JSON = {
    "submissions": ("request",),
    "altered_requests": ("altered",),
    "environments": ("variables",),
    "payloads": ("argv", "own_variables"),
    "jobs": ("shares",),
    "nodes": ("facts",),
    "reservations": ("terms",),
}


def open_for_writing(path: Path) -> sqlite3.Connection:
    """The one writing connection. It is opened before its thread starts, and used by that thread alone."""
    # SQLite gives the journal the database's mode, and both hold users' environments.
    os.close(os.open(path, os.O_CREAT | os.O_RDONLY, 0o600))
    with storage_faults(f"cannot open {path}"):
        db = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
        found = _format_of(db, path)
        verify(db, path)
        db.execute("PRAGMA journal_mode = WAL")
        db.execute("PRAGMA synchronous = FULL")
        for number in range(found + 1, FORMAT + 1):
            steps = "\n".join(file.read_text("utf-8") for file in sorted((_SCHEMA / str(number)).glob("*.sql")))
            db.executescript(f"BEGIN; {steps} PRAGMA user_version = {number}; COMMIT;")
    return db


def open_for_reading(path: Path) -> sqlite3.Connection:
    with storage_faults(f"cannot open {path}"):
        db = sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True, isolation_level=None, check_same_thread=False)
        _format_of(db, path)
    return db


def verify(db: sqlite3.Connection, path: Path) -> None:
    """Read the whole database, of any format, and refuse it if it is damaged."""
    what = f"cannot use {path}"
    with storage_faults(what):
        is_sound = db.execute("PRAGMA quick_check(1)").fetchone()[0] == "ok" and not _has_zeroed_value(db)
    if not is_sound:
        raise RaccoonError(f"{what}: {DAMAGED}", Fault.STORAGE)


def _has_zeroed_value(db: sqlite3.Connection) -> bool:
    """Whether a long value ends in zeros. SQLite's own check cannot tell that a row's last overflow page is zeroed."""
    for table, columns in _LONG_JSON.items():
        present = {name for (name,) in db.execute("SELECT name FROM pragma_table_info(?)", (table,))}
        tests = [f"substr(CAST({column} AS BLOB), -1) = x'00'" for column in columns if column in present]
        if tests and db.execute(f"SELECT 1 FROM {table} WHERE {' OR '.join(tests)} LIMIT 1").fetchone():
            return True
    return False


def is_damage(error: BaseException) -> bool:
    """Whether an exception comes from a damaged page: SQLite says so, or stored JSON ends in zeros."""
    if isinstance(error, json.JSONDecodeError):
        return error.doc.endswith("\0")
    return getattr(error, "sqlite_errorcode", 0) & 0xFF in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


def secret(db: sqlite3.Connection) -> str:
    """The instance's random secret, which is made with its database and kept by backups."""
    return str(db.execute("SELECT secret FROM instance").fetchone()[0])


def _format_of(db: sqlite3.Connection, path: Path) -> int:
    found: int = db.execute("PRAGMA user_version").fetchone()[0]
    if found > FORMAT:
        db.close()
        raise RaccoonError(
            f"{path} has format {found}, from a newer Raccoon; this one reads up to format {FORMAT}. "
            "Upgrade Raccoon, or restore a backup made by this version",
            Fault.STORAGE,
        )
    return found


@contextlib.contextmanager
def storage_faults(what: str) -> Iterator[None]:
    """Turn a full, read-only or damaged disk into a plain refusal."""
    try:
        yield
    except (sqlite3.DatabaseError, json.JSONDecodeError) as error:
        if is_damage(error):
            raise RaccoonError(f"{what}: {DAMAGED}", Fault.STORAGE) from error
        if type(error) not in (sqlite3.OperationalError, sqlite3.DatabaseError):
            raise
        causes = {
            sqlite3.SQLITE_FULL: "no space is left on its disk",
            sqlite3.SQLITE_READONLY: "its disk is read-only",
            sqlite3.SQLITE_IOERR: "its disk refused a write (no space, over quota, read-only or failing)",
        }
        cause = causes.get(getattr(error, "sqlite_errorcode", 0) & 0xFF, error)
        raise RaccoonError(f"{what}: {cause}", Fault.STORAGE) from error


@contextlib.contextmanager
def transaction(db: sqlite3.Connection) -> Iterator[None]:
    """All of it is on disk when the block ends, or none of it is."""
    with storage_faults("nothing was changed, because Raccoon cannot write to its database"):
        db.execute("BEGIN IMMEDIATE")
        try:
            yield
            db.execute("COMMIT")
        finally:
            if db.in_transaction:
                db.execute("ROLLBACK")
