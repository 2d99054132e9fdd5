"""Answering Maui on the Wiki socket."""

from raccoon.daemon.core import Core
from raccoon.daemon.scheduling.gate import Gate


def install(core: Core, gate: Gate) -> None:
    pass
