"""The snapshot in Prometheus's text format. Labels name nodes, queues, states and threads; never a job or a user."""

import math
from collections.abc import Iterable, Iterator, Sequence

from prometheus_client import PROCESS_COLLECTOR, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric, SummaryMetricFamily

from raccoon.model.node import NodeState
from raccoon.model.states import FINAL
from raccoon.turns import in_turns
from raccoon.web import jobs, nodes
from raccoon.web.snapshot import Snapshot

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_MEASURED = {
    "load": ("load1", "Load average over one minute."),
    "cpus": ("machine_cpus", "Processors that the machine has."),
    "busy_cpus": ("busy_cpus", "Processors' worth of CPU time being used."),
    "memory_bytes": ("memory_bytes", "Memory that the machine has."),
    "used_memory_bytes": ("memory_used_bytes", "Memory that is neither free nor cache."),
    "bytes_in": ("network_receive_bytes_per_second", "Network traffic in, over the last polling interval."),
    "bytes_out": ("network_transmit_bytes_per_second", "Network traffic out, over the last polling interval."),
}
_OF_QUEUES = {
    "used_cpus": ("used_cpus", "Processors that the queue's running jobs hold."),
    "wanted_cpus": ("requested_cpus", "Processors that the queue's queued jobs ask for."),
    "longest_wait_seconds": ("longest_wait_seconds", "How long the queue's oldest queued job has waited."),
}


class _Gauge(GaugeMetricFamily):
    def __init__(self, name: str, text: str, labels: Sequence[str], rows: Iterable[Sequence[str | float]]) -> None:
        """Each row is the labels' values, and then the figure."""
        super().__init__(f"raccoon_{name}", text, labels=labels)
        for *values, figure in in_turns(rows):
            if not math.isnan(float(figure)):
                self.add_metric(list(map(str, values)), float(figure))


def _of_nodes(snapshot: Snapshot) -> Iterator[Metric]:
    rows = nodes.all_rows(snapshot)
    listed, states = snapshot.nodes.values(), [node.state for node in snapshot.nodes.values()]
    yield _Gauge("nodes", "Nodes in each state.", ["state"], ((state, states.count(state)) for state in NodeState))
    each_state = ((node.name, state, node.state is state) for node in listed for state in NodeState)
    yield _Gauge("node_state", "1 for the state that the node is in.", ["node", "state"], each_state)
    yield _Gauge("node_cpus", "Processors that jobs can ask for.", ["node"], ((n.name, n.cpus) for n in listed))
    used = ((row.name, row.used_cpus) for row in rows if row.node)
    yield _Gauge("node_used_cpus", "Processors that running jobs hold.", ["node"], used)
    reporting = ((name, host.up) for name, host in snapshot.hosts.items())
    yield _Gauge("node_reporting", "1 while the host's figures arrive.", ["node"], reporting)
    for field, (name, text) in _MEASURED.items():
        yield _Gauge(f"node_{name}", text, ["node"], ((row.name, getattr(row.figures, field)) for row in rows))


def _of_jobs(snapshot: Snapshot) -> Iterator[Metric]:
    queues, daemon = jobs.count_queues(snapshot).items(), snapshot.daemon
    states = ("queued", "held", "running", "suspended")
    counts = ((queue, state, getattr(each, state)) for queue, each in queues for state in states)
    yield _Gauge("jobs", "Unfinished jobs.", ["queue", "state"], counts)
    for field, (name, text) in _OF_QUEUES.items():
        yield _Gauge(f"queue_{name}", text, ["queue"], ((queue, getattr(each, field)) for queue, each in queues))
    yield CounterMetricFamily("raccoon_jobs_submitted", "Jobs submitted.", daemon.events.get("submitted", 0))
    ended = CounterMetricFamily("raccoon_jobs_ended", "Jobs that ended, by their final state.", labels=["state"])
    for state in sorted(FINAL):
        ended.add_metric([state.value], daemon.events.get(state, 0))
    yield ended


def _of_daemon(snapshot: Snapshot) -> Iterator[Metric]:
    daemon = snapshot.daemon
    starts, waits = daemon.events.get("starting", 0), (daemon.first_starts, daemon.waited_seconds)
    yield CounterMetricFamily("raccoon_scheduler_starts", "Jobs started, reruns included.", starts)
    yield SummaryMetricFamily("raccoon_scheduler_wait_seconds", "Time from submission to first start.", *waits)
    about = [(daemon.version, snapshot.cluster, snapshot.scheduler, 1)]
    yield _Gauge("info", "About this daemon.", ["version", "cluster", "scheduler"], about)
    alive = ((name, state == "ok") for name, state in daemon.threads.items())
    yield _Gauge("thread_up", "1 while the thread is neither dead nor hung.", ["thread"], alive)
    yield _Gauge("thread_busy_seconds", "How long the task in hand has taken.", ["thread"], daemon.busy_seconds.items())
    yield from PROCESS_COLLECTOR.collect()


class _Families:
    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot

    def collect(self) -> Iterator[Metric]:
        for source in (_of_nodes, _of_jobs, _of_daemon):
            for family in source(self._snapshot):
                # The library walks them once, and that is most of the work.
                family.samples = in_turns(family.samples)  # type: ignore[assignment]
                yield family


def exposition(snapshot: Snapshot) -> bytes:
    return generate_latest(_Families(snapshot))
