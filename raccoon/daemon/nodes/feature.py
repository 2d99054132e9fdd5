"""Installs the methods about nodes, and the rules that come from them."""

from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Annotated, Any

from pydantic import Field

from raccoon.config.values import Word
from raccoon.daemon.api.fields import Name
from raccoon.daemon.core import Core
from raccoon.daemon.jobs.files import allocation
from raccoon.daemon.methods import Caller
from raccoon.daemon.nodes.restrictions import Restrictions
from raccoon.model.allocation import Place
from raccoon.model.errors import Fault, RaccoonError
from raccoon.model.states import State
from raccoon.node_names import MOST_NAMES

Names = Annotated[tuple[Word, ...], Field(max_length=MOST_NAMES)]


class NodeMethods:
    def __init__(self, core: Core) -> None:
        self._core, self._inventory = core, core.inventory

    def nodes(self, caller: Caller) -> Future[list[dict[str, Any]]]:
        return self._core.wiki.call(self._describe)

    def _describe(self) -> list[dict[str, Any]]:
        used: Counter[str] = Counter()
        jobs: dict[str, list[str]] = {}
        for job in self._core.ledger.active.values():
            for share in job.shares:
                if job.state is not State.SUSPENDED:
                    used[share.node] += job.cpus_held(share, self._inventory.nodes)
                jobs.setdefault(share.node, []).append(job.id)
        return [
            node._asdict()
            | {"state": node.state.value, "reason": node.full_reason or None, "properties": sorted(node.properties)}
            | {"cpus_used": used[node.name], "jobs": jobs.get(node.name, [])}
            | {"address": facts.address or None if (facts := self._inventory.facts.get(node.name)) else None}
            for node in self._inventory.nodes.values()
        ]

    def node_map(self, caller: Caller) -> dict[str, Any]:
        """What bpsh needs outside a job. Internal."""
        places = [Place(node.name, node.number, node.transport, node.state) for node in self._inventory.nodes.values()]
        return allocation(self._core, "", places)._asdict()

    def drain(self, caller: Caller, names: Names, reason: Name = "", powered_off: bool = False) -> Future[bool]:
        caller.require_admin("drain nodes")

        def drain() -> bool:
            self._require_known(names)
            for name in names if powered_off else ():
                if not self._inventory.is_out_of_reach(name):
                    raise RaccoonError(f"{name} still answers, so it is not powered off", Fault.WRONG_STATE)
            self._inventory.drain(names, reason.strip() or f"drained by {caller.user}")
            self._inventory.vouch_powered_off(names if powered_off else ())
            return True

        return self._core.wiki.call(drain)

    def resume_nodes(self, caller: Caller, names: Names) -> Future[bool]:
        caller.require_admin("resume nodes")

        def resume() -> bool:
            self._require_known(names)
            self._inventory.drain(names, "")
            return True

        return self._core.wiki.call(resume)

    def _require_known(self, names: Sequence[str]) -> None:
        for name in names:
            if name not in self._inventory.nodes:
                raise RaccoonError(f"there is no node {name}; `raccoon nodes` lists them", Fault.NOT_FOUND)


def install(core: Core) -> None:
    methods = NodeMethods(core)
    for method in (methods.nodes, methods.node_map, methods.drain, methods.resume_nodes):
        core.methods.add(method.__name__, method)
    Restrictions(core)
    core.on_reload.append(lambda: core.inventory.configure(core.settings))
