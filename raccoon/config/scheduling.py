"""Settings for deciding when and where jobs start."""

from typing import Literal

from pydantic import Field, NonNegativeInt

from raccoon.config.values import Section, Word


class SchedulingKeys(Section):
    scheduler: Literal["builtin", "maui"] = "builtin"
    """Who decides when and where jobs start."""
    backfill: Literal["easy", "none"] = "easy"
    """`easy` lets a job start out of turn if it delays no reservation. `none` starts jobs strictly in order."""
    max_reservations: NonNegativeInt = 16
    """How many `-R y` jobs hold a reservation at once. 0 turns `-R y` off."""
    share_factor: int = Field(default=2, ge=1)
    """How many `#shared` jobs may use one processor."""
    resources: dict[Word, NonNegativeInt] = Field(default_factory=dict)
    """Site-wide counted resources, such as licences, and how many there are: `{matlab: 4}` allows `-l matlab=1`."""
