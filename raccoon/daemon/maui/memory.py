"""What Maui has been told, which outlives a restart of either side. Belongs to the wiki thread.

Maui never forgets a job or node that is merely left out: such a job keeps its processors, and such a node still gets
jobs. So each name is stored before it is first sent, and stays until Maui has read its last record.
"""

import contextlib
import sqlite3
from collections import Counter
from collections.abc import Collection, Mapping

from raccoon.model.errors import RaccoonError
from raccoon.store import maui as stored
from raccoon.store.database import transaction
from raccoon.wiki import limits, replies

# Repeats cost nothing, and one reply may have gone to a Maui that had given up, or to an administrator's own query.
LAST_RECORD_DELIVERIES = 3
_ROOM = {
    "user": limits.USERS,
    "group": limits.USERS,
    "os": limits.SYSTEMS,
    "arch": limits.SYSTEMS,
    "property": limits.FEATURES,
}


class Words:
    """The names in Maui's fixed tables. It drops the jobs of a user for whom it has no room."""

    def __init__(self, db: sqlite3.Connection) -> None:
        self._taken = set(stored.words(db))
        self._counts = Counter(kind for kind, _ in self._taken)
        self.unsaved: list[tuple[str, str]] = []

    def admit(self, kind: str, word: str) -> str | None:
        """The word, if it is safe and Maui has room for it."""
        if (kind, word) not in self._taken:
            if not replies.is_word(word) or self._counts[kind] >= _ROOM[kind]:
                return None
            self._taken.add((kind, word))
            self._counts[kind] += 1
            self.unsaved.append((kind, word))
        return word


class Loaded:
    """The jobs, or the nodes, that Maui may hold."""

    def __init__(self, db: sqlite3.Connection, kind: str, words: Words, now: float) -> None:
        self._db, self._kind, self._words = db, kind, words
        self.forms = stored.loaded(db, kind)
        self._deliveries: Counter[str] = Counter()
        self._versions: dict[str, tuple[object, float]] = {}
        self._listed_at = now

    def save(self, forms: Mapping[str, str], gone: Collection[str] = ()) -> None:
        if not (forms or gone or self._words.unsaved):
            return
        with transaction(self._db):
            stored.save_loaded(self._db, self._kind, forms, gone)
            stored.add_words(self._db, self._words.unsaved)
        self._words.unsaved.clear()
        self.forms.update(forms)
        for name in gone:
            self.forms.pop(name, None)

    def delivered(self, last_records: Collection[str], forms: Mapping[str, str]) -> None:
        """A reply was read that ended these names, and loaded others afresh in these forms."""
        self._deliveries = Counter({name: self._deliveries[name] + 1 for name in last_records})
        # If the disk refuses, the next reply repeats them.
        with contextlib.suppress(RaccoonError):
            self.save(forms, [name for name, count in self._deliveries.items() if count >= LAST_RECORD_DELIVERIES])

    def listed_again(self, names: Collection[str]) -> None:
        """Call with the live names of each reply, so that one that came back is not forgotten."""
        for name in [name for name in self._deliveries if name in names]:
            del self._deliveries[name]

    def update_times(
        self, contents: Mapping[str, object], born_at: Mapping[str, float], now: float
    ) -> dict[str, float]:
        """When each record last changed. It is never too early, so a query by time misses nothing."""
        before, versions = self._versions, {}
        for name, content in contents.items():
            if (version := before.get(name)) is None:
                version = content, max(born_at.get(name, 0), self._listed_at)
            elif version[0] != content:
                version = content, now
            versions[name] = version
        self._versions, self._listed_at = versions, now
        return {name: version[1] for name, version in versions.items()}
