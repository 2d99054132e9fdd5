"""Continuing the jobs that were stopped for a workstation's owner. Belongs to the wiki thread."""

from collections.abc import Sequence

from raccoon.daemon.core import Core
from raccoon.daemon.ledger import Update
from raccoon.daemon.scheduling.gate import Gate
from raccoon.model import transitions
from raccoon.model.errors import Fault, RaccoonError
from raccoon.model.job import OWNER
from raccoon.model.reason import Code, Reason


class Resumption:
    def __init__(self, core: Core, gate: Gate) -> None:
        self._core, self._gate = core, gate
        self._stopped = {job.id for job in core.ledger.active.values() if job.suspended_by == OWNER}
        self._is_due = False
        core.ledger.after_commit.append(self._on_commit)
        # First, so that these jobs get their processors back before a new job can take them.
        gate.on_opportunity.insert(0, self._soon)

    def _on_commit(self, updates: Sequence[Update]) -> None:
        for _, after, _ in updates:
            (self._stopped.add if after.suspended_by == OWNER else self._stopped.discard)(after.id)

    def _soon(self) -> None:
        if self._stopped and not self._is_due:
            self._is_due = True
            self._core.wiki.post(self._resume)

    def _resume(self) -> None:
        self._is_due = False
        for job in [self._core.ledger.active[job_id] for job_id in sorted(self._stopped)]:
            if job.outcome is None and not any(self._core.inventory.has_claim(share.node) for share in job.shares):
                try:
                    self._gate.resume(job)
                except RaccoonError as error:
                    if error.code is Fault.STORAGE:
                        raise
                    reason = Reason(Code.NODE_OWNER, "its node is available again; it waits for processors")
                    self._core.ledger.put(transitions.explain(job, reason))


def install(core: Core, gate: Gate) -> None:
    Resumption(core, gate)
