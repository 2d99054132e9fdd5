"""Reservations of nodes as rows."""

import json
import sqlite3
from typing import Any

from raccoon.model.reservation import Reservation


def load(db: sqlite3.Connection) -> dict[str, Reservation]:
    return {name: _decode(terms) for name, terms in db.execute("SELECT name, terms FROM reservations ORDER BY rowid")}


def _decode(terms: str) -> Reservation:
    fields: dict[str, Any] = json.loads(terms)
    fields |= {key: tuple(fields[key]) for key in ("nodes", "users", "projects")}
    return Reservation(**fields)


def add(db: sqlite3.Connection, reservation: Reservation) -> None:
    db.execute("INSERT INTO reservations VALUES (?, ?)", (reservation.name, json.dumps(reservation._asdict())))


def remove(db: sqlite3.Connection, name: str) -> None:
    db.execute("DELETE FROM reservations WHERE name = ?", (name,))
