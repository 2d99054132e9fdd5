"""Serving the status page, `/metrics` and `/healthz`. Pages are drawn on a thread of their own, `web`."""

from raccoon.daemon.core import Core
from raccoon.daemon.health import Health
from raccoon.daemon.monitor.feature import Monitor
from raccoon.daemon.scheduling.gate import Gate
from raccoon.daemon.web.observer import Observer
from raccoon.daemon.web.routes import Routes
from raccoon.daemon.web.server import Server
from raccoon.daemon.web.shared_pages import SharedPages


def install(core: Core, gate: Gate, monitor: Monitor, health: Health) -> None:
    pages = SharedPages(core, health, Observer(core, gate, monitor))
    core.listeners.listen("web", core.settings.web.listen, Server(core.reactor, Routes(core, health, pages)))
