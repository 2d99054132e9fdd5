"""What is stuck, for the health check and the log."""

import logging
from collections.abc import Mapping

from raccoon.model.text import printable

log = logging.getLogger(__name__)


class Stuck:
    """The wiki thread changes it. `sentences` is replaced whole, so any thread may read that."""

    def __init__(self) -> None:
        self._by_key: Mapping[str, str] = {}

    @property
    def sentences(self) -> list[str]:
        return list(self._by_key.values())

    def note(self, key: str, sentence: str) -> None:
        """Say what is stuck under this key or, with an empty sentence, that nothing is any more."""
        if sentence:
            if key not in self._by_key:
                log.error("%s", sentence)
            self._by_key = {**self._by_key, key: printable(sentence)}
        elif key in self._by_key:
            log.info("no longer so: %s", self._by_key[key])
            self._by_key = {other: text for other, text in self._by_key.items() if other != key}
