"""What Maui has been told, as rows."""

import sqlite3
from collections.abc import Iterable, Mapping


def loaded(db: sqlite3.Connection, kind: str) -> dict[str, str]:
    return dict(db.execute("SELECT name, form FROM maui_loaded WHERE kind = ?", (kind,)))


def save_loaded(db: sqlite3.Connection, kind: str, forms: Mapping[str, str], gone: Iterable[str]) -> None:
    db.executemany("INSERT OR REPLACE INTO maui_loaded VALUES (?, ?, ?)", ((kind, *item) for item in forms.items()))
    db.executemany("DELETE FROM maui_loaded WHERE kind = ? AND name = ?", ((kind, name) for name in gone))


def words(db: sqlite3.Connection) -> list[tuple[str, str]]:
    return db.execute("SELECT kind, word FROM maui_words").fetchall()


def add_words(db: sqlite3.Connection, kinds_and_words: Iterable[tuple[str, str]]) -> None:
    db.executemany("INSERT OR IGNORE INTO maui_words VALUES (?, ?)", kinds_and_words)
