"""A site's own policy: its queues' limits, allocations and the order of jobs."""

from raccoon.daemon.core import Core


def install(core: Core) -> None:
    pass
