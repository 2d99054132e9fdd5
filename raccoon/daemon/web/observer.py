"""Keeps the history, and takes snapshots. Runs on the web thread, which never waits long, so it can show a hang."""

import time
from collections.abc import Mapping
from typing import Any

from raccoon.daemon.core import Core
from raccoon.daemon.monitor.feature import Monitor
from raccoon.daemon.scheduling.gate import Gate
from raccoon.daemon.web.tally import Tally
from raccoon.sched.forecast import Plan
from raccoon.web.history import History
from raccoon.web.snapshot import Daemon, Snapshot, Stay

_FIRST_SAMPLE_SECONDS = 3  # by when most sources have answered
_LEAST_SAMPLE_SECONDS = 1
_VIEWS_OF_THE_PLAN = ("schedule", "queue", "job", "node")  # making it takes the wiki thread's time


class Observer:
    def __init__(self, core: Core, gate: Gate, monitor: Monitor) -> None:
        self._core, self._gate, self._monitor = core, gate, monitor
        self._history, self._tally = History(), Tally(core.ledger)
        core.web.later(min(_FIRST_SAMPLE_SECONDS, self._sample_seconds), self._sample)

    @property
    def _sample_seconds(self) -> float:
        return max(_LEAST_SAMPLE_SECONDS, self._core.settings.supermon.interval)

    def _sample(self) -> None:
        self._core.web.later(self._sample_seconds, self._sample)
        batch, local = self._monitor.batch, self._core.inventory.local_names
        queued = sum(count for (_, state), count in batch.jobs.items() if state == "queued")
        self._history.add(time.time(), self._monitor.hosts, local, sum(batch.cpus.values()), queued)

    def snapshot(self, health: Mapping[str, Any], view: str) -> Snapshot:
        core, settings, site = self._core, self._core.settings, self._core.policy.site
        plan = self._gate.outlook.plan() if view in _VIEWS_OF_THE_PLAN else Plan()
        # Copying a dict is one step, which the wiki thread cannot interrupt. A job may start between the two.
        waiting, active = core.ledger.waiting.copy(), core.ledger.active.copy()
        for job_id in active:
            waiting.pop(job_id, None)
        busy = {worker.name: worker.busy_seconds for worker in core.workers}
        counts = dict(self._tally.events), *self._tally.waits
        return Snapshot(
            now=time.time(),
            cluster=settings.cluster,
            scheduler=settings.scheduler,
            hide_names=settings.web.hide_names,
            refresh_seconds=settings.web.refresh,
            sample_seconds=self._sample_seconds,
            queues=tuple(settings.queues),
            nodes=core.inventory.nodes,
            hosts=self._monitor.hosts,
            used_cpus=self._monitor.batch.cpus,
            history=tuple(self._history.samples),
            active=active,
            waiting=waiting,
            why=core.waiting_reasons.get,
            order=plan.order,
            planned=[Stay(*each, "reserved" if each.job.id in plan.reserved else "planned") for each in plan.starts],
            closures=plan.closures,
            has_accounts=bool(site.projects or site.divisions or site.facilities),
            daemon=Daemon(health["raccoon"], health["started_at"], health["threads"], busy, *counts),
        )
