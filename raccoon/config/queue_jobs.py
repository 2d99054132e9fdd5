"""A queue's settings for how its jobs run."""

import re
from typing import Annotated

from pydantic import AfterValidator, Field

from raccoon.config.values import Section


def _check_variables(variables: dict[str, str]) -> dict[str, str]:
    for name, value in variables.items():
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
            raise ValueError(f"{name[:80]!r} is not the name of a variable; write NAME: value")
        if "\0" in value:
            raise ValueError(f"the value of {name} holds a NUL, which no variable can")
    return variables


Variables = Annotated[dict[str, str], AfterValidator(_check_variables)]


class QueueRunKeys(Section):
    wrapper: str | None = None
    """Takes the place of the site's `wrapper`."""
    on_node: bool = False
    """Run every job's program on its first node, as `--on-node` does."""
    environment: Variables = Field(default_factory=dict)
    """Variables that a job gets unless its submitter set them."""
