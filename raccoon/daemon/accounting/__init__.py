"""Writing the daily accounting logs."""

from raccoon.daemon.core import Core


def install(core: Core) -> None:
    pass
