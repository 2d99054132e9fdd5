"""Deciding when and where jobs start."""

import itertools

from raccoon.daemon.core import Core
from raccoon.daemon.scheduling.gate import Gate
from raccoon.model.states import State


def install(core: Core) -> Gate:
    gate = Gate(core)

    def schedule() -> None:
        for job in [job for job in core.ledger.waiting.values() if job.state is State.QUEUED]:
            places = list(itertools.islice(gate.free_cpus().elements(), job.request.processors))
            if len(places) < job.request.processors:
                return
            gate.start(job, places)

    if core.settings.scheduler == "builtin":
        core.ledger.after_commit.append(lambda _: core.wiki.post(schedule))
        core.inventory.on_change.append(lambda: core.wiki.post(schedule))
        core.wiki.post(schedule)
    return gate
