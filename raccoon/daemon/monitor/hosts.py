"""Every host's latest figures, whether it is up, and which source is believed about it. Translate thread only.

Silence is counted in rounds of polling, not by the clock, so that a master that was stopped or busy blames no node.
"""

import logging
import time
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from types import MappingProxyType

from raccoon.daemon.monitor.sources import Source
from raccoon.metrics.catalog import is_reserved
from raccoon.metrics.ganglia import metric_elements
from raccoon.metrics.host import Host
from raccoon.metrics.rates import rates
from raccoon.metrics.replies import MAX_HOSTS
from raccoon.metrics.sample import Counters, Sample, Values
from raccoon.model.node import NodeFacts
from raccoon.node_names import fold
from raccoon.store.monitored_hosts import StoredHost

# gmetad keeps a file for every name that it has ever seen.
MAX_EXTRA_NAMES = 1000
# Another source that reports a host is believed once the present one has missed this many rounds.
_HANDOVER_ROUNDS = 2
log = logging.getLogger(__name__)


@dataclass(slots=True)
class _Entry:
    host: Host
    heard_in: int  # the round; until it is heard from, the first in which it is asked
    facts: NodeFacts | None = None  # if the settings list it
    source: Source | None = None
    fault: str = ""
    counters: Counters | None = None
    counted_at: float = 0.0
    rates: Values = field(default_factory=dict)
    repeated: bool = False


class HostTable:
    def __init__(self, stored: Iterable[StoredHost]) -> None:
        # A host that was up was heard from until the restart, whatever time is stored.
        now = time.time()
        self._entries = {
            host.name: _Entry(Host(*host)._replace(reported_at=now if host.up else host.reported_at), 1)
            for host in stored
        }
        self._round = 0
        self._problems: dict[Source, str] = {}
        self._extra_names: set[str] = set()
        # What the wiki thread has yet to be given. Its owner takes them.
        self.new_facts: dict[str, NodeFacts] = {}
        self.to_store: dict[str, StoredHost | None] = {}
        self.urgent = False  # whether any of the new facts bears on where jobs can run

    def hosts(self) -> Mapping[str, Host]:
        return MappingProxyType({entry.host.name: entry.host for entry in self._entries.values()})

    def configure(self, sources: Collection[Source], known: Mapping[str, NodeFacts]) -> None:
        """`known` is what stands for a node until it is heard from, or has been silent for too long."""
        self._problems = {source: self._problems[source] for source in self._problems.keys() & sources}
        daemons = {name.lower(): (name, source) for source in sources for name in source.nodes}
        for key in [key for key, entry in self._entries.items() if entry.facts and key not in daemons]:
            del self._entries[key]
        for key, (name, source) in daemons.items():
            entry = self._entries.get(key)
            if entry is None or entry.facts is None or entry.facts.name != name:
                if entry and entry.facts is None:
                    self.to_store[key] = None
                facts = known.get(name) or NodeFacts(name, False, "not heard from yet")
                host = Host(name, facts.up, facts.reason, facts.address)
                self._entries[key] = _Entry(host, self._round + 1, facts, source)
            elif entry.source and entry.source.nodes:
                entry.source = source

    def note_problem(self, source: Source, problem: str) -> None:
        if problem:
            self._problems[source] = problem
        else:
            self._problems.pop(source, None)

    def note_fault(self, source: Source, name: str, fault: str) -> None:
        if (entry := self._entries.get(name.lower())) and entry.source in (source, None):
            entry.fault = fault

    def take(self, source: Source, name: str, sample: Sample, address: str, at: float) -> bool:
        """Returns False if there is no room for the host."""
        key = name.lower()
        if (entry := self._entries.get(key)) is None:
            if source.nodes:  # a reload has just removed it
                return True
            if len(self._entries) >= MAX_HOSTS:
                return False
            entry = self._entries[key] = _Entry(Host(key, False), self._round)
        if entry.source is not source and entry.source != source:
            if entry.counters and not source.nodes and self._round - entry.heard_in <= _HANDOVER_ROUNDS:
                return True
            # Two sources may count differently.
            entry.source, entry.counters = source, None
        self._update_rates(entry, sample.counters, at)
        values = sample.gauges | entry.rates
        if sample.extras:
            values |= self._admitted(sample.extras)
        before = entry.host
        entry.host = Host(
            before.name, True, "", address, time.time(), MappingProxyType(values), metric_elements(values)
        )
        entry.heard_in, entry.fault = self._round, ""
        if entry.facts:
            self._set_facts(entry, _measured(entry.facts, sample, address, believed=bool(source.nodes)))
        elif not before.up or before.address != address:
            self.to_store[key] = StoredHost(*entry.host[:5])
        if not before.up and before.reported_at:
            log.info("host %s is up again", before.name)
        return True

    def next_round(self, silent_rounds: int, forget_seconds: float) -> None:
        self._round += 1
        now, silent = time.time(), []
        for key, entry in [item for item in self._entries.items() if self._round - item[1].heard_in >= silent_rounds]:
            host = entry.host
            if entry.facts is None and not host.up and now - host.reported_at > forget_seconds:
                del self._entries[key]
                self.to_store[key] = None
            elif (reason := self._why_silent(entry)) != host.reason and (host.up or entry.source):
                entry.host, entry.counters = Host(host.name, False, reason, host.address, host.reported_at), None
                if entry.facts:
                    self._set_facts(entry, entry.facts._replace(up=False, reason=reason))
                else:
                    self.to_store[key] = StoredHost(*entry.host[:5])
                if host.up and not entry.fault:
                    silent.append(entry.host)
        if silent:
            log.warning("down: %s (%s)", fold([host.name for host in silent]), silent[0].reason)

    def _why_silent(self, entry: _Entry) -> str:
        if entry.source is None:
            return "no source has reported it since the restart"
        unexplained = "does not answer" if entry.source.nodes else "no longer reports it"
        return entry.fault or f"{entry.source.name_in_reasons} {self._problems.get(entry.source, unexplained)}"

    def _update_rates(self, entry: _Entry, counters: Counters, at: float) -> None:
        if counters == entry.counters and entry.rates and not entry.repeated:
            # A supermon server may hand out one sample twice, which says nothing about the time between.
            entry.repeated = True
            return
        entry.rates = rates(entry.counters, counters, at - entry.counted_at) if entry.counters else {}
        entry.counters, entry.counted_at, entry.repeated = counters, at, False

    def _admitted(self, extras: Values) -> Values:
        for name in extras:
            if len(self._extra_names) < MAX_EXTRA_NAMES and not is_reserved(name):
                self._extra_names.add(name)
        return {name: value for name, value in extras.items() if name in self._extra_names}

    def _set_facts(self, entry: _Entry, facts: NodeFacts) -> None:
        assert entry.facts
        self.urgent = self.urgent or _standing(facts) != _standing(entry.facts)
        entry.facts = self.new_facts[facts.name] = facts


def _standing(facts: NodeFacts) -> tuple[object, ...]:
    return facts.up, facts.reason, facts.cpus, facts.memory_bytes, facts.gpus, facts.os, facts.arch, facts.report


def _measured(before: NodeFacts, sample: Sample, address: str, believed: bool) -> NodeFacts:
    """What the sample does not say stays as it was."""
    gauges = sample.gauges

    def size(name: str) -> int:
        return int(gauges.get(name, 0)) * 1024

    return before._replace(
        up=True,
        reason="",
        cpus=sample.usable_cpus or before.cpus,
        memory_bytes=size("mem_total") or before.memory_bytes,
        free_memory_bytes=size("mem_available") or size("mem_free") + size("mem_cached") + size("mem_buffers"),
        swap_bytes=size("swap_total"),
        free_swap_bytes=size("swap_free"),
        load=float(gauges.get("load_one", 0)),
        gpus=int(gauges.get("gpu_num", before.gpus)),
        os=str(gauges.get("os_name", before.os)).lower(),
        arch=str(gauges.get("machine_type", before.arch)),
        address=address or before.address,
        report=sample.report if believed else before.report,
    )
