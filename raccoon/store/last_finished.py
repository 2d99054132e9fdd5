"""The jobs that ended last."""

import sqlite3

from raccoon.model.job import Job
from raccoon.store import jobs


def last_finished(db: sqlite3.Connection, count: int) -> list[Job]:
    """Newest first."""
    keys = db.execute("SELECT number, task FROM jobs WHERE NOT live ORDER BY ended_at DESC LIMIT ?", (count,))
    return [job for number, task in keys.fetchall() for job in jobs.named(db, number, task)]
