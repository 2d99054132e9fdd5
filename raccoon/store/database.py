"""Opening, migrating, writing and copying the database.

Format N is reached by running the files in `schema/N/` in the order of their names. A released folder never changes.
"""

import contextlib
import os
import sqlite3
from collections.abc import Iterator
from pathlib import Path

from raccoon.model.errors import Fault, RaccoonError

FORMAT = 2
_SCHEMA = Path(__file__).with_name("schema")


def open_for_writing(path: Path) -> sqlite3.Connection:
    """The one writing connection. It is opened before its thread starts, and used by that thread alone."""
    # SQLite gives the journal the database's mode, and both hold users' environments.
    os.close(os.open(path, os.O_CREAT | os.O_RDONLY, 0o600))
    with storage_faults(f"cannot open {path}"):
        db = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
        found = _format_of(db, path)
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
    except sqlite3.DatabaseError as error:
        if type(error) not in (sqlite3.OperationalError, sqlite3.DatabaseError):
            raise
        causes = {
            sqlite3.SQLITE_FULL: "no space is left on its disk",
            sqlite3.SQLITE_READONLY: "its disk is read-only",
            sqlite3.SQLITE_IOERR: "its disk refused a write (no space, over quota, read-only or failing)",
        }
        raise RaccoonError(f"{what}: {causes.get(error.sqlite_errorcode & 0xFF, error)}", Fault.STORAGE) from error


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
