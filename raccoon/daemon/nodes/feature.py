"""Installs what the daemon does about nodes."""

from collections import Counter
from concurrent.futures import Future
from typing import Any

from raccoon.daemon.core import Core
from raccoon.daemon.methods import Caller
from raccoon.model.states import State


def install(core: Core) -> None:
    def describe() -> list[dict[str, Any]]:
        used: Counter[str] = Counter()
        jobs: dict[str, list[str]] = {}
        for job in core.ledger.active.values():
            for share in job.shares:
                used[share.node] += 0 if job.state is State.SUSPENDED else share.cpus
                jobs.setdefault(share.node, []).append(job.id)
        return [
            node._asdict()
            | {"properties": sorted(node.properties), "cpus_used": used[node.name], "jobs": jobs.get(node.name, [])}
            for node in core.inventory.nodes.values()
        ]

    def nodes(caller: Caller) -> Future[list[dict[str, Any]]]:
        return core.wiki.call(describe)

    core.methods.add("nodes", nodes)
    core.on_reload.append(lambda: core.inventory.configure(core.settings))
