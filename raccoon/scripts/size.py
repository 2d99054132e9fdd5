"""From the nodes, tasks and processors that a script states to processors and a node specification."""

from collections.abc import Callable
from typing import Any

from raccoon.model.errors import RaccoonError
from raccoon.model.nodespec import MAX_NUMBER, parse_nodespec


class Size:
    """Zero or empty means not stated."""

    def __init__(self) -> None:
        self.line = 0
        self.nodes = 0
        self.tasks = 0
        self.tasks_per_node = 0
        self.cpus_per_task = 0
        self.on_one_node = False
        self.gpus: tuple[int, str] = (0, "job")  # how many for each "job", "node" or "task"
        self.hosts: list[str] = []
        self.properties: list[str] = []
        self.exclusive = False
        self.nodespec = ""  # given outright, in place of the counts

    @property
    def total_tasks(self) -> int:
        return self.tasks or max(self.nodes, len(self.hosts), 1) * (self.tasks_per_node or 1)

    @property
    def total_nodes(self) -> int:
        """One, if the script does not say."""
        tasks, per_node = self.total_tasks, self.tasks_per_node
        spread = -(-tasks // per_node) if per_node else len(self.hosts)
        return min(self.nodes or spread or 1, tasks)

    def settle(self, warn: Callable[[str], None]) -> tuple[dict[str, Any], dict[str, Any]]:
        """The request's fields, and the `nodes` and `ppn` that the script states."""
        fields: dict[str, Any] = {"cpus_per_task": self.cpus_per_task} if self.cpus_per_task else {}
        if self.nodespec:
            return fields | {"nodespec": self._with_modifiers(self.nodespec)}, {}
        cpus, nodes, per_node = self.cpus_per_task or 1, self.nodes, self.tasks_per_node
        tasks = self.total_tasks
        if tasks * cpus > MAX_NUMBER:
            raise RaccoonError(f"that makes {tasks * cpus:,} processors, over the limit of {MAX_NUMBER:,}")
        if nodes and per_node and tasks > nodes * per_node:
            raise RaccoonError(f"{tasks} tasks do not fit on {nodes} nodes with {per_node} on each")
        if nodes > tasks:
            warn(f"{tasks} tasks cannot use {nodes} nodes, so the job gets {tasks}")
            nodes = tasks
        if not nodes and per_node and self.tasks:
            nodes = self.total_nodes
        is_even = per_node and tasks == (nodes or 1) * per_node
        stated = {"nodes": nodes or None, "ppn": per_node * cpus if is_even else None}
        if self.nodes or self.tasks or per_node or self.cpus_per_task:
            fields["processors"] = tasks * cpus
        else:
            stated["processors"] = None
        if nodes := nodes or min(len(self.hosts), tasks) or self._implied_nodes(tasks, warn):
            fields["nodespec"] = self._with_modifiers("+".join(self._groups(nodes, tasks, cpus, warn)))
        return fields, stated

    def _implied_nodes(self, tasks: int, warn: Callable[[str], None]) -> int:
        """GPUs, properties and whole nodes can be asked for only with a number of nodes."""
        wants_kind = bool(self.properties or self.exclusive)
        if self.on_one_node or self.tasks_per_node or (tasks == 1 and (wants_kind or self.gpus[0])):
            return 1
        if self.gpus[0]:
            warn(f"GPUs need a number of nodes, so all {tasks} tasks go on one; give a number to spread them")
            return 1
        if wants_kind:
            wishes = [*self.properties, *["exclusive use"] * self.exclusive]
            warn(f"{' and '.join(wishes)[:80]} is ignored, because the script gives no number of nodes")
        return 0

    def _groups(self, nodes: int, tasks: int, cpus: int, warn: Callable[[str], None]) -> list[str]:
        each, fuller = divmod(tasks, nodes)
        count, scope = self.gpus

        def group(head: object, node_tasks: int) -> str:
            gpus = {"job": -(-count // nodes), "node": count, "task": count * node_tasks}[scope]
            return f"{head}:ppn={node_tasks * cpus}" + (f":gpus={gpus}" if gpus else "")

        hosts = self.hosts[:nodes]
        if unused := self.hosts[nodes:]:
            warn(f"the job needs fewer nodes than are named, so it does not use {','.join(unused)[:80]}")
        named = [group(host, each + (position < fuller)) for position, host in enumerate(hosts)]
        fuller = max(0, fuller - len(hosts))
        rest = ((fuller, each + 1), (nodes - len(hosts) - fuller, each))
        return named + [group(number, node_tasks) for number, node_tasks in rest if number]

    def _with_modifiers(self, text: str) -> str:
        words = [*self.properties, *["excl"] * (self.exclusive and not parse_nodespec(text).exclusive)]
        return parse_nodespec("#".join([text, *words])).text
