"""Serving the status page, `/metrics` and `/healthz`."""

from raccoon.daemon.core import Core
from raccoon.daemon.health import Health
from raccoon.daemon.monitor.feature import Monitor
from raccoon.daemon.scheduling.gate import Gate


def install(core: Core, gate: Gate, monitor: Monitor, health: Health) -> None:
    pass
