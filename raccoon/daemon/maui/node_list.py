"""The answer to GETNODES, and the names by which Maui knows the nodes. Belongs to the wiki thread."""

import contextlib
import functools
import itertools
import re
import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from raccoon.daemon.core import Core
from raccoon.daemon.maui.memory import Loaded, Words
from raccoon.daemon.maui.server import Answer
from raccoon.daemon.maui.shapes import MB
from raccoon.model.errors import RaccoonError
from raccoon.model.node import Node, NodeState
from raccoon.model.request import JobRequest
from raccoon.model.states import State
from raccoon.wiki import limits, ranks, replies
from raccoon.wiki.requests import Query

_CHANGING_BYTES = 110  # of a record, beyond its name, its fixed attributes and its features
_STAND_IN = re.compile(r"raccoon-[0-9]+")


class Needs(NamedTuple):
    """What a job asks of every one of its nodes, in words that Maui knows."""

    features: str = ""
    os: str = ""
    arch: str = ""


_NO_NEEDS = Needs()


class Roster:
    """What follows from the inventory alone, and so is worked out only when that changes."""

    def __init__(self, inventory: Mapping[str, Node], words: Words) -> None:
        self.inventory = inventory
        nodes = list(itertools.islice(inventory.values(), limits.NODES))
        self.names = _maui_names(nodes)
        self.longest_name = max(map(len, self.names.values()), default=1)
        self.cpus_by_size = sorted(node.cpus for node in nodes)
        self.disk_per_cpu = ranks.disk_per_cpu(sum(self.cpus_by_size))
        self.everything = frozenset(self.names)
        # Maui goes on calling a node by the name it first had, with or without its domain.
        self._by_maui_name = {alias.partition(".")[0]: name for name, alias in self.names.items()}
        self._by_maui_name |= {alias: name for name, alias in self.names.items()}
        fixed = {node.name: _fixed_attributes(node, self.disk_per_cpu, words) for node in nodes}
        spare = limits.REPLY_BYTES - sum(len(text) + self.longest_name + _CHANGING_BYTES for text in fixed.values())
        room = min(limits.FEATURE_LIST_BYTES, spare // max(1, len(nodes)))
        shown = {node.name: _properties(node, words, room) for node in nodes}
        # An attribute that is left out keeps its value, so a node without features needs a word for that.
        self.fixed = {
            name: text + replies.attributes({"FEATURE": ":".join(shown[name]) or "NONE"})
            for name, text in fixed.items()
        }
        hidden = {word for node in nodes for word in node.properties.difference(shown[node.name])}
        self._features = {word for words in shown.values() for word in words} - hidden - self.everything
        self._systems = _spellings("os", {node.os for node in nodes}, words)
        self._architectures = _spellings("arch", {node.arch for node in nodes}, words)

    def needs_of(self, request: JobRequest) -> Needs | None:
        """None if Maui has no words for them. Those sent are the nodes' own, never the user's."""
        spec = request.nodespec
        if spec is None and not request.os and not request.arch:
            return _NO_NEEDS
        features = spec.words(spec.groups[0]) if spec else ()
        os, arch = self._systems.get(request.os.lower()), self._architectures.get(request.arch.lower())
        if (spec and len(spec.groups) > 1) or os is None or arch is None or not self._features.issuperset(features):
            return None
        needs = Needs(":".join(sorted(set(features))), os, arch)
        return needs if len(needs.features) <= limits.FEATURE_LIST_BYTES else None

    def own_names(self, maui_names: Iterable[str]) -> list[str]:
        known = self._by_maui_name
        return [known.get(name) or known.get(name.partition(".")[0], name) for name in maui_names]

    def joined(self, own_names: Iterable[str]) -> str:
        """A node that has left the settings while a job runs on it is left out."""
        return ":".join([self.names[name] for name in own_names if name in self.names])


def _maui_names(nodes: Sequence[Node]) -> dict[str, str]:
    """Maui takes `b` and `b.example.org` for one node, and some words for no node at all."""
    plain = {node.name for node in nodes}

    def usable(name: str) -> bool:
        host, dot, _ = name.partition(".")
        return replies.is_word(name) and not _STAND_IN.fullmatch(host) and not (dot and host in plain)

    return {node.name: node.name if usable(node.name) else f"raccoon-{node.number}" for node in nodes}


def _spellings(kind: str, reported: set[str], words: Words) -> dict[str, str]:
    """Raccoon ignores case here and Maui does not, so only what all nodes spell alike will do."""
    ways = Counter(word.lower() for word in reported)
    return {"": ""} | {word.lower(): word for word in reported if ways[word.lower()] == 1 and words.admit(kind, word)}


def _fixed_attributes(node: Node, disk_per_cpu: int, words: Words) -> str:
    return replies.attributes(
        {
            "CPROC": node.cpus or None,
            "CMEMORY": node.memory_bytes // MB or None,
            "CSWAP": node.swap_bytes // MB or None,
            "CDISK": node.cpus * disk_per_cpu,
            "OS": words.admit("os", node.os),
            "ARCH": words.admit("arch", node.arch),
        }
    )


def _properties(node: Node, words: Words, room_bytes: int) -> list[str]:
    """Raccoon chooses the nodes of a job that asks for one that is left out."""
    shown = [word for word in sorted(node.properties) if words.admit("property", word)]
    ends = itertools.accumulate(len(word) + 1 for word in shown)
    return [word for word, end in zip(shown, ends, strict=True) if end <= room_bytes]


@functools.lru_cache(maxsize=4096)
def _changing_attributes(free_cpus: int, free_mb: int | None, load_hundredths: int) -> str:
    return replies.attributes({"APROC": free_cpus, "AMEMORY": free_mb, "CPULOAD": f"{load_hundredths / 100:.2f}"})


class NodeList:
    def __init__(self, core: Core, words: Words) -> None:
        self._core, self._words = core, words
        self._loaded = Loaded(core.ledger.db, "node", words, time.time())
        self._roster = Roster(core.inventory.nodes, words)

    @property
    def roster(self) -> Roster:
        if self._roster.inventory is not self._core.inventory.nodes:
            self._roster = Roster(self._core.inventory.nodes, self._words)
        return self._roster

    def answer(self, query: Query, now: float) -> Answer:
        contents = self._contents(now)
        updated_at = self._loaded.update_times(contents, {}, now)
        # A node that is known only in memory is still better than no nodes, and the next poll tries again.
        with contextlib.suppress(RaccoonError):
            self._loaded.save({name: "" for name in contents if name not in self._loaded.forms})
        self._loaded.listed_again(contents)
        names = query.names or [*(name for name in self._loaded.forms if name not in contents), *contents]
        gone = [name for name in names if name not in contents]
        records = [replies.record(name, "Down", now, replies.attributes({"CDISK": 0})) for name in gone]
        for name in names:
            if name in contents and updated_at[name] >= query.since:
                state, rest = contents[name]
                records.append(replies.record(name, state, updated_at[name], rest))
        on_delivery = functools.partial(self._loaded.delivered, gone, {}) if gone and not query.names else None
        return Answer(replies.listing(records), on_delivery)

    def _contents(self, now: float) -> dict[str, tuple[str, str]]:
        roster, facts = self.roster, self._core.inventory.facts
        used: Counter[str] = Counter()
        promised_bytes: Counter[str] = Counter()
        for job in self._core.ledger.active.values():
            for share in job.shares:
                promised_bytes[share.node] += share.memory_bytes
                if job.state is not State.SUSPENDED:
                    used[share.node] += job.cpus_held(share, roster.inventory)
        closed = {
            name
            for closure in self._core.rules.closures_at(now)
            if closure.start <= now < closure.end and not closure.users and not closure.projects
            for name in closure.nodes
        }
        contents = {}
        for name, alias in roster.names.items():
            node = roster.inventory[name]
            state = _state(node, used[name], name in closed)
            free = node.cpus - used[name] if state in ("Idle", "Running") else 0
            load = facts[name].load if name in facts else 0
            # By what jobs asked for, not by what is in use: that is how the gate counts.
            free_mb = max(0, node.memory_bytes - promised_bytes[name]) // MB if node.memory_bytes else None
            changing = _changing_attributes(free, free_mb, round(load * 100) if 0 < load < 1e6 else 0)
            contents[alias] = state, roster.fixed[name] + changing
        return contents


def _state(node: Node, used_cpus: int, closed: bool) -> str:
    if node.state is NodeState.DOWN or not node.cpus:
        return "Down"
    if node.state is not NodeState.UP or closed:
        return "Drained"
    return "Busy" if used_cpus >= node.cpus else "Running" if used_cpus else "Idle"
