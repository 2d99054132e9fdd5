"""What the daemon's features share. Each feature has an `install(core)`, which runs before any thread does."""

import sqlite3
from collections.abc import Callable, Mapping
from typing import Any

from raccoon.config.schema import Settings
from raccoon.daemon.ledger import Ledger
from raccoon.daemon.listeners import Listeners
from raccoon.daemon.methods import Methods
from raccoon.daemon.nodes.inventory import Inventory
from raccoon.daemon.rules import Rules
from raccoon.daemon.stuck import Stuck
from raccoon.daemon.worker import Worker
from raccoon.instance import Instance
from raccoon.model.reason import Reason
from raccoon.policy.engine import SitePolicy
from raccoon.store import database


class Core:
    def __init__(self, instance: Instance, settings: Settings, reactor: Any) -> None:
        self.instance = instance
        self.reactor = reactor
        self.wiki = Worker("wiki")
        self.xmlrpc = Worker("xmlrpc")
        self.translate = Worker("translate")
        # No job waits for these two.
        self.accounting = Worker("accounting")
        self.web = Worker("web")
        # A reload replaces it whole, so any thread may read it; keep no copy.
        self.settings = settings

        # The wiki thread's.
        self.ledger = Ledger(database.open_for_writing(instance.database))
        self.inventory = Inventory(self.ledger.db, settings)
        self.rules = Rules()
        self.policy = SitePolicy(self.rules)
        self.stuck = Stuck()
        self.on_reload: list[Callable[[], None]] = []

        # The xmlrpc thread's.
        self.reader: sqlite3.Connection = database.open_for_reading(instance.database)
        self.methods = Methods()

        # The reactor's.
        self.listeners = Listeners(reactor, instance)

        # Why queued jobs wait, by id. The scheduler replaces it whole, so any thread may read it.
        self.waiting_reasons: Mapping[str, Reason] = {}

    @property
    def vital_workers(self) -> tuple[Worker, ...]:
        return self.translate, self.wiki, self.xmlrpc

    @property
    def workers(self) -> tuple[Worker, ...]:
        return *self.vital_workers, self.accounting, self.web
