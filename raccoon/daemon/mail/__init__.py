"""Mail to users about their jobs."""

from raccoon.daemon.core import Core


def install(core: Core) -> None:
    pass
