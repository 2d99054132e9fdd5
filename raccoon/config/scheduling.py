"""Settings for deciding when and where jobs start."""

from typing import Literal

from raccoon.config.values import Section


class SchedulingKeys(Section):
    scheduler: Literal["builtin", "maui"] = "builtin"
    """Who decides when and where jobs start."""
