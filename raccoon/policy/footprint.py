"""How many processors a request counts for against limits and caps. A `#excl` job keeps its nodes whole."""

import functools
from collections.abc import Callable, Mapping

from raccoon.model.node import Node
from raccoon.model.nodespec import NodeSpec
from raccoon.model.request import JobRequest
from raccoon.policy.site import Site


class Footprint:
    """Any thread may call it. `nodes` gives a mapping that is only ever replaced whole."""

    def __init__(self, site: Site, nodes: Callable[[], Mapping[str, Node]]) -> None:
        self._site, self._nodes = site, nodes
        self._cache: tuple[Mapping[str, Node] | None, Callable[[NodeSpec, str], int]] = None, self._whole

    def __call__(self, request: JobRequest) -> int:
        if request.nodespec is None or not request.exclusive:
            return request.processors
        known, whole = self._cache
        if (nodes := self._nodes()) is not known:
            whole = functools.lru_cache(1024)(self._whole)
            self._cache = nodes, whole
        return whole(request.nodespec, request.queue)

    def _whole(self, spec: NodeSpec, queue: str) -> int:
        """On the smallest nodes that suit, since the job's own are not yet chosen."""
        limit = self._site.queue(queue).nodes
        nodes = [node for node in self._nodes().values() if limit is None or node.name in limit.nodes]

        @functools.cache
        def smallest(words: tuple[str, ...], ppn: int) -> int:
            suited = (node for node in nodes if all(word == node.name or word in node.properties for word in words))
            return min((node.cpus for node in suited if node.cpus >= ppn), default=ppn)

        return sum(group.nodes * smallest(spec.words(group), group.ppn) for group in spec.groups)
