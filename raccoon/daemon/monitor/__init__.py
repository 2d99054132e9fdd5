"""The translate thread's work: polling sources, and serving Ganglia XML."""

from raccoon.daemon.core import Core
from raccoon.daemon.monitor.feature import Monitor


def install(core: Core) -> Monitor:
    return Monitor(core)
