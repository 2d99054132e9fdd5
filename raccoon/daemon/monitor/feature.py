"""Runs the rounds of polling, and publishes what they find to gmetad, the scheduler and the store."""

import functools
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path

from raccoon.daemon.core import Core
from raccoon.daemon.monitor.batch_use import BatchUse
from raccoon.daemon.monitor.ganglia_server import GangliaServer
from raccoon.daemon.monitor.hosts import HostTable
from raccoon.daemon.monitor.poller import Answer
from raccoon.daemon.monitor.polling import Polling, Wish
from raccoon.daemon.monitor.reading import TURN_SECONDS, Reader
from raccoon.daemon.monitor.sources import Source, sources_of
from raccoon.daemon.worker import Timer
from raccoon.metrics import ganglia
from raccoon.metrics.host import Host
from raccoon.model.node import NodeFacts
from raccoon.protocol import node_socket
from raccoon.store import monitored_hosts
from raccoon.turns import in_turns

_SILENT_ROUNDS = 4
_LEAST_SILENT_SECONDS = 5  # time for a node daemon to restart, however short the interval
_SETTLE_SECONDS = 2  # by when most sources have answered


class Monitor:
    """Any thread may read `hosts`, which is replaced whole and never changed, and `batch`."""

    def __init__(self, core: Core) -> None:
        self._core = core
        self._started_at = time.time()
        self._master = node_socket.host_name()
        self.batch = BatchUse(core.ledger, lambda: core.inventory.nodes)
        self.hosts: Mapping[str, Host] = {}
        self._polling = Polling(core.reactor, self._answered)
        # The translate thread's.
        self._table = HostTable(monitored_hosts.load(core.ledger.db))
        self._reader = Reader(self._table)
        self._next_round: Timer | None = None
        self._publishing = False
        self._configured: tuple[list[Source], float] | None = None

        self._configure()
        self.hosts = self._table.hosts()
        core.on_reload.append(lambda: core.translate.post(self._configure))
        core.listeners.listen("ganglia", core.settings.ganglia.listen, GangliaServer(core.reactor, self._document))

    def _configure(self) -> None:
        core = self._core
        local_socket = Path(node_socket.folder(str(core.instance.home), local=True), "metrics.sock")
        sources, interval = sources_of(core.settings, local_socket), core.settings.supermon.interval
        if (sources, interval) == self._configured:
            return
        self._configured = sources, interval
        # A local node is this machine, which is up before its daemon has said so.
        local = {
            name: NodeFacts(name, True, cpus=node.cpus)
            for name, node in core.inventory.nodes.items()
            if node.transport == "local"
        }
        self._table.configure(sources, {**local, **core.inventory.facts})
        self._reader.keep_only(sources)
        core.reactor.callFromThread(self._polling.configure, sources, interval)
        if self._next_round:
            self._next_round.cancel()
        self._next_round = core.translate.later(0, self._round)

    def _silent_rounds(self) -> int:
        return max(_SILENT_ROUNDS, math.ceil(_LEAST_SILENT_SECONDS / self._core.settings.supermon.interval) + 1)

    def _round(self) -> None:
        core, settings = self._core, self._core.settings.supermon
        self._next_round = core.translate.later(settings.interval, self._round)
        core.translate.later(min(_SETTLE_SECONDS, settings.interval / 2), self._hand_over_facts)
        self._table.next_round(self._silent_rounds(), settings.forget_after)
        self._publish()
        core.reactor.callFromThread(self._polling.ask_all)

    def _answered(self, answers: Sequence[Answer]) -> Future[list[Wish]]:
        return self._core.translate.call(self._read, answers)

    def _read(self, answers: Sequence[Answer]) -> list[Wish]:
        if not self._publishing and any(answer.data for answer in answers):
            # Publishing costs a step for every host, so the more there are, the more answers share one.
            self._publishing = True
            self._core.translate.later(len(self.hosts) / 10_000, self._publish)
        return [self._reader.read(answer) for answer in in_turns(answers, TURN_SECONDS)]

    def _publish(self) -> None:
        self._publishing = False
        core, table = self._core, self._table
        self.hosts = table.hosts()
        if table.urgent:
            self._hand_over_facts()
        if table.to_store:
            core.wiki.post(monitored_hosts.save, core.ledger.db, table.to_store)
            table.to_store = {}

    def _hand_over_facts(self) -> None:
        table = self._table
        if table.new_facts:
            self._core.wiki.post(self._core.inventory.take_facts, table.new_facts)
            table.new_facts, table.urgent = {}, False

    def _document(self) -> Iterator[bytes]:
        settings, nodes, used, hosts = self._core.settings, self._core.inventory.nodes, self.batch.cpus, self.hosts
        # Ganglia has metrics only for hosts, so the queue's go with the master. A local node is the master.
        master = next((name for name, node in nodes.items() if node.transport == "local"), self._master)
        queue = ganglia.metric_elements(self.batch.cluster_values(list(settings.queues), nodes))

        def batch_elements(name: str) -> bytes:
            own = _processor_elements(nodes[name].cpus, used.get(name, 0)) if name in nodes else b""
            return own + queue if name.lower() == master.lower() else own

        listed = list(hosts.values())
        if master.lower() not in map(str.lower, hosts):
            listed.append(Host(master, True))
        tmax = math.ceil(self._silent_rounds() * settings.supermon.interval / 4)
        return ganglia.document(settings.cluster, listed, batch_elements, time.time(), self._started_at, tmax)


@functools.lru_cache(maxsize=1024)
def _processor_elements(total: int, used: int) -> bytes:
    return ganglia.metric_elements({"batch_cpus_total": total, "batch_cpus_used": used})
