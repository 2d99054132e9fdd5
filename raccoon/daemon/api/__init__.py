"""The XML-RPC socket, and the methods about jobs."""

from raccoon.daemon.api import admin, alter, cancel, holds, server, status, submit, suspend, wait
from raccoon.daemon.api.job_cap import JobCap
from raccoon.daemon.core import Core
from raccoon.daemon.dependencies import Dependencies
from raccoon.daemon.health import Health
from raccoon.daemon.jobs.reconcile import Reconciler
from raccoon.daemon.scheduling.gate import Gate


def install(core: Core, gate: Gate, health: Health, reconciler: Reconciler) -> None:
    dependencies, cap = Dependencies(core), JobCap(core)
    submit.install(core, dependencies, cap)
    alter.install(core, dependencies, cap)
    suspend.install(core, gate)
    cancel.install(core, reconciler)
    for subject in (holds, status, wait, admin):
        subject.install(core)
    server.listen(core, health)
