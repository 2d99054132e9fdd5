"""The XML-RPC socket, and the methods about jobs."""

from raccoon.daemon.api import admin, cancel, server, status, submit, wait
from raccoon.daemon.core import Core
from raccoon.daemon.health import Health


def install(core: Core, health: Health) -> None:
    for subject in (submit, cancel, status, wait, admin):
        subject.install(core)
    server.listen(core, health)
