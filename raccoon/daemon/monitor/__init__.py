"""The translate thread's work: polling sources, and serving Ganglia XML."""

from raccoon.daemon.core import Core


def install(core: Core) -> None:
    pass
