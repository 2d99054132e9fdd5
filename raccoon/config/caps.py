"""Settings that queues, users and groups have in common."""

from typing import Annotated

from pydantic import Field, NonNegativeInt

from raccoon.config.values import Section, from_text
from raccoon.model.errors import RaccoonError
from raccoon.policy import site


def _parse_member(text: str) -> str:
    if not text.removeprefix("@") or not text.isprintable() or set(text) & set(":,*"):
        raise RaccoonError(f'{text[:80]!r} is not a user or a group; write ann, or "@physics" in quotes for a group')
    return text


Members = tuple[Annotated[str, from_text(_parse_member)], ...]
Priority = Annotated[int, Field(ge=-1_000_000, le=1_000_000)]


class Caps(Section):
    max_running_jobs: NonNegativeInt | None = None
    """The most jobs that run at once. Further ones wait."""
    max_running_processors: NonNegativeInt | None = None
    """The most processors in use at once."""
    max_queued_jobs: NonNegativeInt | None = None
    """The most jobs that wait, counting each task of an array. Further ones are refused."""
    max_queued_processors: NonNegativeInt | None = None
    """The most processors that waiting jobs ask for."""

    def caps(self) -> site.Caps:
        return site.Caps(*(getattr(self, key) for key in site.Caps._fields))
