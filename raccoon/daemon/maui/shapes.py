"""A request in Maui's terms: equal tasks, each with its processors and memory. Pure functions."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from raccoon.model.request import JobRequest
from raccoon.sched.demand import memory_for
from raccoon.wiki import limits

WHOLE_NODE = -1
MB = 1 << 20


class Shape(NamedTuple):
    tasks: int
    cpus_per_task: int
    memory_mb_per_task: int = 0
    nodes: int | None = None  # given only with tasks_per_node: either alone lets Maui split the tasks unevenly
    tasks_per_node: int | None = None
    placed: bool = False  # Wiki cannot say what it needs, so Raccoon chooses its nodes


def shape_of(request: JobRequest) -> Shape:
    """Memory is rounded down: rounded up, a job that just fits a node would never be started."""
    spec, memory, scope = request.nodespec, request.memory_bytes, request.memory_scope
    if spec is None:
        tasks = max(1, request.processors // request.cpus_per_task)
        if scope == "node" and memory and tasks > 1:
            return Shape(tasks, request.cpus_per_task, placed=True)
        per_task = memory // tasks if scope == "job" else memory_for(request, request.cpus_per_task)
        return Shape(tasks, request.cpus_per_task, per_task // MB)
    placed = len(spec.groups) > 1 or any(group.gpus for group in spec.groups)
    if spec.exclusive:
        return Shape(spec.total_nodes, WHOLE_NODE, placed=placed)
    widest = max(group.ppn for group in spec.groups)
    per_task = memory // {"job": spec.total_processors, "node": widest, "process": 1}[scope] // MB
    if placed:
        return Shape(spec.total_processors, 1, per_task, placed=True)
    return Shape(spec.total_processors, 1, per_task, spec.total_nodes, widest)


def task_nodes(shape: Shape, processor_nodes: Iterable[str]) -> list[str]:
    """One name for each task, from one for each processor."""
    cpus = Counter(processor_nodes)
    if shape.cpus_per_task == WHOLE_NODE:
        return list(cpus)
    return [node for node, count in cpus.items() for _ in range(max(1, count // shape.cpus_per_task))]


def processor_nodes(request: JobRequest, nodes: Sequence[str]) -> list[str]:
    """One name for each processor, from one for each task."""
    tasks = shape_of(request).tasks
    each = request.processors // tasks if len(nodes) == tasks else 1
    return [node for node in nodes for _ in range(each)]


def faults(request: JobRequest, longest_name: int, cpus_by_size: Sequence[int]) -> Iterator[str]:
    """What Maui would mangle. `cpus_by_size` has each node's processors, fewest first."""
    shape, spec = shape_of(request), request.nodespec
    most_tasks = min(limits.TASKS_PER_JOB, limits.NODE_LIST_BYTES // (longest_name + 1))
    if shape.tasks > most_tasks:
        yield (
            f"Maui can start at most {most_tasks:,} tasks in one job here, not {shape.tasks:,}; "
            "ask for fewer, or group them with --cpus-per-task or whole nodes (-l nodes=N:ppn=P#excl)"
        )
    too_wide = (
        spec.total_nodes > limits.NODES_PER_JOB
        if spec
        else len(cpus_by_size) > limits.NODES_PER_JOB
        and shape.tasks > sum(cpus // shape.cpus_per_task for cpus in cpus_by_size[-limits.NODES_PER_JOB :])
    )
    if too_wide:
        yield f"Maui can start a job on at most {limits.NODES_PER_JOB:,} nodes; ask for fewer"
