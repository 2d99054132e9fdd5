"""Joins the site's policy to the ledger, the store and the clock. Belongs to the wiki thread."""

import time
from collections.abc import Sequence

from raccoon.daemon.core import Core
from raccoon.daemon.ledger import Change, Update
from raccoon.daemon.paced import Paced
from raccoon.daemon.scheduling.gate import Gate
from raccoon.daemon.site import reports
from raccoon.daemon.site.moves import Mover
from raccoon.daemon.worker import Timer
from raccoon.model.states import WAITING
from raccoon.policy.allocations import Books
from raccoon.policy.engine import CHARGED
from raccoon.store import usage

# A running job can take a project over its threshold at any moment, while use ages out only on the hour.
_REVIEW_SECONDS_WHEN_BUSY = 2
_REVIEW_SECONDS_WHEN_IDLE = 60


class Steward:
    def __init__(self, core: Core, gate: Gate) -> None:
        self._core, self._gate, self._policy = core, gate, core.policy
        self._mover = Mover(core)
        self._review = Paced(core.wiki, self._review_flags, 20, 0)
        self._alarm: Timer | None = None
        self._policy.books = Books(usage.by_hour(core.ledger.db))
        self._configure()
        core.on_reload.append(self._configure)
        core.ledger.before_commit.append(self._store_charges)
        core.ledger.after_commit.append(self._on_commit)
        core.rules.queued_checks.append(lambda *request: self._policy.counts.queued_faults(*request))

    def _configure(self) -> None:
        core = self._core
        self._policy.configure(
            core.settings.site(),
            lambda jobs, now: self._gate.scheduler.order(jobs, now),
            lambda: core.inventory.nodes,
            core.ledger.jobs.values(),
            usage.faded(core.ledger.db),
            time.time(),
        )
        self._mover.check(core.ledger.waiting.values())
        self._review.request()

    def _store_charges(self, change: Change, updates: Sequence[Update]) -> None:
        for before, job, _ in updates if self._policy.keeps_usage else ():
            if before and before.state in CHARGED and (charge := self._policy.charge_for(job, change.now)):
                usage.add(change.db, charge, self._policy.site.half_life_seconds)

    def _on_commit(self, updates: Sequence[Update]) -> None:
        now = time.time()
        # A job may have been admitted under earlier flags, or have come back from running.
        self._mover.check(job for _, job, _ in updates if job.state in WAITING)
        for before, job, _ in updates if self._policy.watches_jobs else ():
            self._policy.observe(job, now)
            if (before is not None and before.state in CHARGED) != (job.state in CHARGED):
                self._review.request()

    def _review_flags(self) -> None:
        core, policy = self._core, self._policy
        if self._alarm:
            self._alarm.cancel()
        if not policy.has_allocations:
            return
        pause = _REVIEW_SECONDS_WHEN_BUSY if policy.is_charging else _REVIEW_SECONDS_WHEN_IDLE
        self._alarm = core.wiki.later(pause, self._review.request)
        if policy.review(time.time()):
            self._mover.check(core.ledger.waiting.values())
            core.rules.changed()


def install(core: Core, gate: Gate) -> None:
    Steward(core, gate)
    reports.install(core, gate)
