"""The rules on starts that come from nodes: the master's cap, workstations' hours, and who may use a node."""

import fnmatch
import functools
import os.path
from collections.abc import Iterable

from raccoon.config.nodes import Allow
from raccoon.daemon.core import Core
from raccoon.model.job import Job, Owner
from raccoon.model.node_policy import OwnerAction
from raccoon.model.request import JobRequest
from raccoon.model.rules import Closure, NodeLimit, Quota
from raccoon.model.text import counted
from raccoon.node_names import fold
from raccoon.policy.hours import closed_spans

DEFAULT_HOSTED_JOBS = 256
_CLOSURES_LAST_SECONDS = 3600


class Restrictions:
    def __init__(self, core: Core) -> None:
        self._core = core
        self._configure()
        core.inventory.on_configure.append(self._configure)
        core.rules.quotas.append(self._hosting)
        core.rules.node_limits.append(self._allowed_nodes)
        core.rules.closures.append(self._closures)

    def _configure(self) -> None:
        settings = self._core.settings
        has_real_nodes = any(entry.transport != "local" for entry in settings.nodes)
        cap = settings.max_hosted_jobs or DEFAULT_HOSTED_JOBS * has_real_nodes
        label = f"room on the master, which hosts at most {counted(cap, 'job')} (--on-node needs none)"
        self._quotas = (Quota("hosted jobs", 1, cap, label),) if cap else ()
        self._choosy = [entry for entry in settings.nodes if entry.allow != Allow()]
        self._limit_without = functools.cache(self._limit)
        self._closed: list[Closure] = []
        self._closed_at = -float("inf")

    def _hosting(self, job: Job) -> Iterable[Quota]:
        return self._quotas if self._quotas and not self._core.settings.runs_on_node(job.request) else ()

    def _allowed_nodes(self, owner: Owner, request: JobRequest) -> NodeLimit | None:
        if not self._choosy:
            return None
        queue = self._core.settings.queues.get(request.queue)
        is_special = queue is not None and queue.role == "special"
        barred = tuple(
            index for index, entry in enumerate(self._choosy) if not _allows(entry.allow, owner, request, is_special)
        )
        return self._limit_without(barred) if barred else None

    def _limit(self, barred: tuple[int, ...]) -> NodeLimit:
        names = frozenset(self._core.inventory.ranges).difference(*(self._choosy[index].names for index in barred))
        return NodeLimit(names, "that allow its queue, its groups and its program")

    def _closures(self, now: float) -> list[Closure]:
        """Where jobs are only stopped or reniced, one may as well start just before the hours end."""
        if not 0 <= now - self._closed_at < _CLOSURES_LAST_SECONDS:
            self._closed, self._closed_at = [], now
            for entry in self._core.settings.nodes:
                if (
                    entry.available
                    and entry.available.hours
                    and entry.available.action in (OwnerAction.KILL, OwnerAction.REQUEUE)
                ):
                    names = frozenset(entry.names)
                    label = f"the owner's time on {fold(entry.names)}"
                    spans = closed_spans(entry.available.conditions(), now)
                    self._closed += [Closure(names, start, end, label) for start, end in spans]
        return self._closed


def _allows(allow: Allow, owner: Owner, request: JobRequest, is_special: bool) -> bool:
    def is_program(pattern: str) -> bool:
        spelling = os.path.normpath if "/" in pattern else os.path.basename
        return fnmatch.fnmatchcase(spelling(request.program), pattern)

    return (
        (not allow.queues or is_special or request.queue in allow.queues)
        and (not allow.groups or not {owner.group, *owner.groups}.isdisjoint(allow.groups))
        and (not allow.programs or any(map(is_program, allow.programs)))
    )
