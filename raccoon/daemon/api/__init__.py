"""The XML-RPC socket, and the methods about jobs."""

from raccoon.daemon.api import admin, alter, cancel, server, status, submit, suspend, wait
from raccoon.daemon.core import Core
from raccoon.daemon.dependencies import Dependencies
from raccoon.daemon.health import Health
from raccoon.daemon.scheduling.gate import Gate


def install(core: Core, gate: Gate, health: Health) -> None:
    dependencies = Dependencies(core)
    submit.install(core, dependencies)
    alter.install(core, dependencies)
    suspend.install(core, gate)
    for subject in (cancel, status, wait, admin):
        subject.install(core)
    server.listen(core, health)
