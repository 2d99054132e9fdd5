"""What passes between the daemon and its mail courier."""

import contextlib
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple, Self

from raccoon.model.text import printable
from raccoon.store.outbox import Letter
from raccoon.system.files import sync_folder


class Order(NamedTuple):
    daemon_pid: int
    database: str
    receipts: str
    smtp: tuple[str, int] | None
    sendmail: str
    sender: str | None
    domain: str | None


class Setback(NamedTuple):
    """The mailer works, but did not take this message."""

    token: str
    recipient: str
    queued_at: float
    trouble: str
    final: bool

    @classmethod
    def of(cls, letter: Letter, trouble: str, final: bool) -> Self:
        return cls(letter.token, letter.recipient, letter.queued_at, printable(trouble[:500]), final)


class Report(NamedTuple):
    outage: str  # why no more could be sent, if the fault lies with no one message
    setbacks: list[Setback]


class Receipts:
    """An empty file for each delivered message whose row may still be in the outbox."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._blank = folder / "blank"

    def prepare(self) -> None:
        """Before sending: a disk that cannot take the receipt must stop the message, or it would go again and again."""
        self._blank.touch()

    def record(self, token: str) -> None:
        self._blank.rename(self._folder / f"{token}.sent")
        sync_folder(str(self._folder))

    def tokens(self) -> set[str]:
        return {path.stem for path in self._folder.glob("*.sent")}

    def remove(self, tokens: Iterable[str]) -> None:
        for token in tokens:
            # One that stays does no harm, and is removed the next time.
            with contextlib.suppress(OSError):
                (self._folder / f"{token}.sent").unlink()
