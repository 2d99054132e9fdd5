"""The resources of PBS's `-l`: TORQUE's `nodes`, PBS Pro's `select`, and the limits that they share."""

from collections.abc import Mapping
from typing import NamedTuple

from raccoon.model.errors import RaccoonError
from raccoon.model.nodespec import parse_nodespec
from raccoon.scripts import values
from raccoon.scripts.step import COMMAND_LINE, Note, Step

# In order of precedence.
_MEMORY_SCOPES = {"mem": "job", "pmem": "process", "vmem": "job", "pvmem": "process"}
_SIZES = ("select", "nodes", "procs", "ncpus", "mppwidth")
_NEEDS_VALUE = (*_MEMORY_SCOPES, *_SIZES, "walltime", "cput", "place", "ppn", "host", "feature", "arch")


class _Chunk(NamedTuple):
    number: int
    cpus: int
    ranks: int
    gpus: int
    memory_bytes: int
    host: str


def apply_resources(step: Step, resources: Mapping[str, Note]) -> None:
    sizes = [name for name in _SIZES if name in resources]
    size = min(sizes, key=lambda name: resources[name].line != COMMAND_LINE, default="")
    # `nodes=1,ncpus=8` is how some sites ask for the processors of one node.
    per_node = "ppn" if "ppn" in resources else "ncpus" if size == "nodes" and resources[size].text == "1" else ""
    for name, (line, value) in resources.items():
        with step.reading.at(line, f"-l {name}"):
            if name in _NEEDS_VALUE and not value:
                raise RaccoonError(f"its value is missing; write {name}=VALUE without blanks")
            if name == size:
                _size(step, name, value, resources)
            elif name in (per_node, "mppnppn"):
                step.resize().tasks_per_node = values.count(value)
            elif name in sizes:
                step.reading.warn(f"-l {name} is ignored: -l {size} gives the job's size")
            else:
                _other(step, name, value)
    if step.size.nodespec and (step.size.gpus[0] or step.size.hosts or step.size.tasks_per_node):
        step.reading.warn(f"hosts, ppn and GPUs count only within -l {size}, and are ignored", step.size.line)


def _size(step: Step, name: str, value: str, resources: Mapping[str, Note]) -> None:
    size = step.resize()
    if name == "select":
        placing = resources["place"].text.split(":") if "place" in resources else []
        _select(step, [_chunk(step, text) for text in value.split("+")], placing)
    elif name != "nodes":
        size.tasks, size.on_one_node = values.count(value), name == "ncpus"
    elif values.is_number(value):
        size.nodes = values.count(value)
    else:
        # PBS Pro takes ncpus for ppn.
        size.nodespec = parse_nodespec(value if "ppn=" in value else value.replace(":ncpus=", ":ppn=")).text


def _other(step: Step, name: str, value: str) -> None:
    if name in ("walltime", "cput"):
        seconds = values.clock(value, (86400, 3600, 60, 1), "HH:MM:SS")
        step.set_limit("wall_seconds" if name == "walltime" else "cpu_seconds", seconds)
    elif name in _MEMORY_SCOPES:
        step.ask_memory(name, values.size_bytes(value, "b"), _MEMORY_SCOPES[name], 1 + list(_MEMORY_SCOPES).index(name))
    elif name == "place":
        for word in value.split(":"):
            if word in ("excl", "exclhost"):
                step.resize().exclusive = True
            elif word not in ("free", "pack", "scatter", "vscatter", "shared"):
                step.reading.ignore(f"place={word}")
    elif name == "naccesspolicy" and value.lower() in ("singlejob", "shared"):
        step.resize().exclusive = value.lower() == "singlejob"
    elif name == "feature" and all(map(values.PROPERTY.fullmatch, value.split(":"))):
        step.resize().properties += value.split(":")
    elif name == "host":
        step.resize().hosts = [value]
    elif name == "arch":
        step.set("arch", value)
    elif name == "software" and values.PROPERTY.fullmatch(value):
        step.count_resource(value, 1)
    else:
        values.set_site_resource(step, name, value)


def _chunk(step: Step, text: str) -> _Chunk:
    items = text.split(":")
    number = 1 if "=" in items[0] else values.count(items.pop(0))
    if not all("=" in item for item in items):
        raise RaccoonError(f"{text[:40]!r} is not a chunk; write it as 2:ncpus=4:mem=8gb")
    given = {name: value for name, _, value in (item.partition("=") for item in items)}
    ranks = values.count(given.pop("mpiprocs", "0"), 0)
    chunk = _Chunk(
        number,
        max(values.count(given.pop("ncpus", str(ranks)), 0), 1),
        ranks,
        values.count(given.pop("ngpus", "0"), 0),
        values.size_bytes(given.pop("mem", "0"), "b"),
        given.pop("host", "") or given.pop("vnode", ""),
    )
    if "ompthreads" in given:
        threads = values.count(given.pop("ompthreads"))
        # A value from -v stands.
        if "OMP_NUM_THREADS" not in step.own_variables:
            step.export(f"OMP_NUM_THREADS={threads}")
    for name, value in given.items():
        step.reading.ignore(f"the chunk's {name}={value}")
    return chunk


def _select(step: Step, chunks: list[_Chunk], placing: list[str]) -> None:
    size, first = step.size, chunks[0]
    number, processors = sum(c.number for c in chunks), sum(c.number * c.cpus for c in chunks)
    step.stated |= {"nodes": number, "ppn": first.cpus if len({c.cpus for c in chunks}) == 1 else None}
    threads = {c.cpus / c.ranks if c.ranks else 1 for c in chunks}
    if len(threads) == 1 and (each := threads.pop()) == int(each):
        size.cpus_per_task = int(each) if each > 1 else 0
    else:
        step.reading.warn("mpiprocs is ignored, because it does not divide the processors evenly")
    memory, scope = max(c.memory_bytes for c in chunks), "node"
    if memory:
        step.stated |= {"memory_bytes": memory, "memory_scope": scope}
    if "pack" in placing:
        gpus, memory = sum(c.number * c.gpus for c in chunks), sum(c.number * c.memory_bytes for c in chunks)
        chunks = [first._replace(number=1, cpus=processors, gpus=gpus)]
    elif len(chunks) == 1 and first.cpus == 1 and not (first.gpus or first.host or set(placing) - {"free", "shared"}):
        # Chunks may share a node, which the groups of a node specification may not.
        size.tasks, scope, chunks = number, "process", []
    size.nodespec = "+".join(
        f"{c.number}{f':{c.host}' * bool(c.host)}:ppn={c.cpus}{f':gpus={c.gpus}' * bool(c.gpus)}" for c in chunks
    )
    if memory:
        step.ask_memory("the chunks' mem", memory, scope)
