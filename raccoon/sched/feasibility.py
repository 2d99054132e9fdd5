"""Requests that no set of nodes could ever meet. Nodes that are down count, since they may come back."""

import functools
import itertools
from collections.abc import Iterator, Mapping

from raccoon.model.node import Node, NodeState
from raccoon.model.nodespec import contradiction
from raccoon.model.request import JobRequest
from raccoon.model.rules import NodeLimit, StartRules
from raccoon.model.text import counted, suggestion
from raccoon.model.units import format_size
from raccoon.sched.cluster import Cluster
from raccoon.sched.demand import Demand, Piece, demand_of
from raccoon.sched.wording import having, listed, qualities, sizes

_UNKNOWN = 1 << 30


class Feasibility:
    def __init__(self, nodes: Mapping[str, Node]) -> None:
        self._nodes = nodes
        self._words = {word for node in nodes.values() for word in (node.name, *node.properties)}
        self._at_best = functools.lru_cache(8)(self._cluster_at_best)

    def faults(self, request: JobRequest, limits: tuple[NodeLimit, ...]) -> list[str]:
        if faults := [*_contradictions(request), *self._unknown_words(request)]:
            return faults
        cluster, demand = self._at_best(request.arch, request.os), demand_of(request, limits)
        return [] if cluster.place_when_idle(demand) else [_shortfall(cluster, request, demand)]

    def _unknown_words(self, request: JobRequest) -> Iterator[str]:
        spec = request.nodespec
        words = dict.fromkeys(word for group in spec.groups for word in spec.words(group)) if spec else {}
        for word in [word for word in words if word not in self._words][:5]:
            hint = suggestion(word, self._words) or "; `raccoon nodes` lists them"
            yield f"no node has the name or property {word!r}{hint}"
        for key, wanted in (("arch", request.arch), ("os", request.os)):
            known = {getattr(node, key).lower() for node in self._nodes.values()}
            if wanted and wanted.lower() not in known and not any(map(_is_unmeasured, self._nodes.values())):
                yield f"no node has {key}={wanted[:80]}; the nodes have {listed(sorted(known - {''})) or 'none set'}"

    def _cluster_at_best(self, arch: str, os: str) -> Cluster:
        """Every node up, and those that have never been heard from as the request would have them."""
        return Cluster({name: _hoped_for(node, arch, os) for name, node in self._nodes.items()}, StartRules())


def _is_unmeasured(node: Node) -> bool:
    return not node.cpus or (node.state is NodeState.DOWN and not node.memory_bytes)


def _hoped_for(node: Node, arch: str, os: str) -> Node:
    if _is_unmeasured(node):
        node = node._replace(cpus=node.cpus or _UNKNOWN, gpus=node.gpus or 64, arch=node.arch or arch, os=node.os or os)
    return node._replace(state=NodeState.UP)


def _contradictions(request: JobRequest) -> Iterator[str]:
    spec, per_task = request.nodespec, request.cpus_per_task
    if spec and (fault := contradiction(spec)):
        yield str(fault)
    if spec and spec.total_processors != request.processors:
        yield (
            f"the job asks for {counted(request.processors, 'processor')}, but its nodes give "
            f"{spec.total_processors:,} (nodes times ppn); leave out -p, or make the two agree"
        )
    elif spec and any(group.ppn % per_task for group in spec.groups):
        yield f"tasks of {per_task} processors do not fill the nodes; make each ppn a multiple of {per_task}"
    elif request.processors % per_task:
        yield f"tasks of {per_task} processors do not add up to {request.processors}; ask for a multiple of {per_task}"
    if spec and any(group.mics for group in spec.groups):
        yield "mics= asks for Xeon Phi cards, which are not scheduled; ask for their nodes by a property"


def _shortfall(cluster: Cluster, request: JobRequest, demand: Demand) -> str:
    for piece, count in demand:
        names = cluster.eligible(piece.where)
        have = sum(piece.fitting(cluster.capacities[name]) for name in names)
        if have >= count:
            continue
        nodes = [cluster.nodes[name] for name in names]
        if piece.packs:
            return _too_few_processors(request, piece, have, nodes)
        for host, limit in itertools.product(piece.where.words, piece.where.limits):
            if host in cluster.nodes and host not in limit.nodes:
                return f"the job asks for node {host}, but may use only nodes {limit.label}; ask for another"
        features = having(qualities(piece.where) + sizes(piece), piece.where)
        largest = f" ({_largest(piece, nodes)})" if nodes and not have else ""
        return (
            f"the job asks for {counted(count, 'node')}{features}, but the cluster has {have or 'none'}{largest}; "
            "ask for less, or see `raccoon nodes`"
        )
    return (
        f"the job's groups need {sum(count for _, count in demand):,} different nodes, and too few of the cluster's "
        f"{len(cluster.nodes):,} suit them all at once; ask for fewer, or see `raccoon nodes`"
    )


def _too_few_processors(request: JobRequest, piece: Piece, have: int, nodes: list[Node]) -> str:
    asked = f"the job asks for {counted(request.processors, 'processor')}"
    if features := having(qualities(piece.where), piece.where):
        asked += f" on nodes{features}" if qualities(piece.where) else features
    if (total := sum(node.cpus for node in nodes)) < request.processors:
        return f"{asked}, but {'those have' if features else 'the cluster has'} {total:,}; ask for fewer"
    fitting = f"only {counted(have, 'such task')}" if have else "no such task"
    return (
        f"{asked}, in tasks that each need {listed(sizes(piece))} on one node, but {fitting} "
        f"would fit ({_largest(piece, nodes)}); ask for less"
    )


def _largest(piece: Piece, nodes: list[Node]) -> str:
    most = [counted(max(node.cpus for node in nodes), "processor")]
    if piece.memory_bytes or piece.node_memory_bytes:
        most.append(f"{format_size(max(node.memory_bytes for node in nodes))} of memory")
    if piece.gpus:
        most.append(counted(max(node.gpus for node in nodes), "GPU"))
    return f"the most on one node is {listed(most)}"
