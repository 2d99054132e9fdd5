"""Whether the threads live and move, and nothing is stuck.

Runs on the reactor, so that it can speak for a thread that cannot.
"""

import faulthandler
import logging
import os
import time
from typing import Any

from twisted.internet.task import LoopingCall

from raccoon import __version__
from raccoon.daemon.core import Core
from raccoon.daemon.worker import Worker

_CHECK_SECONDS = 2
_CHECKS_TO_BE_SURE = 3  # so that a machine waking from a pause is not taken for a hang
log = logging.getLogger(__name__)


class Health:
    def __init__(self, core: Core) -> None:
        self._core = core
        self._started_at = time.time()
        self._failed_checks: dict[Worker, int] = {}  # in a row

    def watch(self) -> None:
        LoopingCall(self._check).start(_CHECK_SECONDS, now=False)

    def report(self) -> dict[str, Any]:
        stuck = self._core.stuck.sentences
        threads = {worker.name: self._state(worker) for worker in self._core.workers}
        return {
            "pid": os.getpid(),
            "healthy": all(state == "ok" for state in threads.values()) and not stuck,
            "raccoon": __version__,
            "cluster": self._core.settings.cluster,
            "scheduler": self._core.settings.scheduler,
            "home": str(self._core.instance.home),
            "started_at": self._started_at,
            "threads": threads,
            "stuck": stuck,
            "storage_fault": self._core.ledger.storage_fault,
            "endpoints": self._core.listeners.endpoints,
            "jobs": {"waiting": len(self._core.ledger.waiting), "active": len(self._core.ledger.active)},
        }

    def _state(self, worker: Worker) -> str:
        if not worker.thread.is_alive():
            return "dead"
        return "hung" if worker.busy_seconds > self._core.settings.thread_timeout else "ok"

    def _check(self) -> None:
        failed = {worker: state for worker in self._core.workers if (state := self._state(worker)) != "ok"}
        self._failed_checks = {worker: self._failed_checks.get(worker, 0) + 1 for worker in failed}
        for worker, state in failed.items():
            if self._failed_checks[worker] < _CHECKS_TO_BE_SURE:
                continue
            if state == "dead" or worker in self._core.vital_workers:
                log.critical("the %s thread is %s; the daemon stops so that it can be restarted", worker.name, state)
                faulthandler.dump_traceback()
                os._exit(os.EX_SOFTWARE)
            if self._failed_checks[worker] == _CHECKS_TO_BE_SURE:
                # A restart would not mend the disk that holds the logs, and jobs can go on without them.
                log.error("the %s thread is hung; jobs go on", worker.name)
