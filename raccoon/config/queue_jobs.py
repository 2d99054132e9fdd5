"""A queue's settings for how its jobs run."""

from pydantic import Field

from raccoon.config.values import Section


class QueueRunKeys(Section):
    wrapper: str | None = None
    """Takes the place of the site's `wrapper`."""
    on_node: bool = False
    """Run every job's program on its first node, as `--on-node` does."""
    environment: dict[str, str] = Field(default_factory=dict)
    """Variables that a job gets unless its submitter set them."""
