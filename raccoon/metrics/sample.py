"""One host's categories as checked numbers and text, under gmond's names and in its units."""

import contextlib
import re
import socket
from collections.abc import Mapping
from typing import NamedTuple

from raccoon.metrics.atoms import from_atom
from raccoon.metrics.replies import Categories
from raccoon.metrics.sexp import Garbage, Tree

MAX_EXTRA_METRICS = 100
CPU_STATES = ("user", "nice", "system", "idle", "iowait", "irq", "softirq", "steal")

Values = dict[str, float | str]
Report = tuple[tuple[str, tuple[str, ...]], ...]
_Fields = Mapping[str, Tree]  # each with its name still at its head

_KNOWN = frozenset(
    {"cpuinfo", "avenrun", "time", "netinfo", "meminfo", "swapinfo", "fsinfo", "sysinfo", "raccoon"}
    | {"paging", "switch", "vmstat"}  # counters that no standard graph draws
)
_MEMORY = (("total", "mem_total"), ("free", "mem_free"), ("buffer", "mem_buffers"), ("shared", "mem_shared"))
_SYSTEM_NUMBERS = (("boottime", "boottime"), ("running", "proc_run"), ("processes", "proc_total"), ("gpus", "gpu_num"))
_SYSTEM_TEXTS = (("os", "os_name"), ("release", "os_release"), ("arch", "machine_type"))
_NOT_DISKS = frozenset({"tmpfs", "ramfs", "rootfs", "nfs", "nfs4", "iso9660", "squashfs"})
# gmetad makes a file of each metric's name, and does not escape the text that it passes on.
_METRIC_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_.-]{0,79}")
_UNSAFE_TEXT = re.compile(r"[^A-Za-z0-9_.+-]")


class Counters(NamedTuple):
    """What only has meaning beside an earlier sample."""

    timestamp: int | None
    jiffies: int | None
    cpus: int
    ticks: Mapping[str, int]  # summed over the processors, by state
    interfaces: Mapping[str, tuple[int, ...]]  # bytes and packets in, then bytes and packets out
    wide: bool  # known not to wrap at 32 bits


class Sample(NamedTuple):
    gauges: Values
    extras: Values  # from categories that Raccoon does not know
    counters: Counters
    address: str
    usable_cpus: int
    report: Report


def read_sample(categories: Categories) -> Sample:
    try:
        return _read(categories)
    except Garbage:
        raise
    except (ValueError, TypeError, IndexError, AttributeError):
        raise Garbage("a field is empty, or is not of the kind that its category has") from None


def _read(categories: Categories) -> Sample:
    cpu, clock, system = _fields(categories, "cpuinfo"), _fields(categories, "time"), _fields(categories, "sysinfo")
    cpus = len(cpu["user"]) - 1 if "user" in cpu else 0
    gauges: Values = {"cpu_num": cpus} if cpus else {}
    if load := _fields(categories, "avenrun").get("avenrun"):
        for name, value in zip(("load_one", "load_five", "load_fifteen"), _numbers(load, 2**32), strict=False):
            gauges[name] = value / 2048
    _add_memory(gauges, categories)
    _add_disks(gauges, _fields(categories, "fsinfo"))
    if system:
        gauges.update((name, _number(system, field, 2**32)) for field, name in _SYSTEM_NUMBERS if field in system)
        gauges.update((name, _text(system[field][1])) for field, name in _SYSTEM_TEXTS if field in system)
    interfaces = _interfaces(_fields(categories, "netinfo"))
    counters = Counters(
        _number(clock, "timestamp") if "timestamp" in clock else None,
        _number(clock, "jiffies") if "jiffies" in clock else None,
        cpus,
        {state: sum(_numbers(cpu[state])) for state in CPU_STATES if state in cpu},
        interfaces,
        _number(system, "counterbits") == 64 or max(map(max, interfaces.values()), default=0) >= 2**32,
    )
    report = tuple(
        (from_atom(name), tuple(map(from_atom, field[1:]))) for name, field in _fields(categories, "raccoon").items()
    )
    extras = {} if _KNOWN.issuperset(categories) else _extras(categories)
    address = socket.inet_ntoa(_number(cpu, "node", 2**32).to_bytes(4, "little")) if "node" in cpu else ""
    return Sample(gauges, extras, counters, address, _number(system, "cpus", 2**20) or cpus, report)


def _fields(categories: Categories, name: str) -> _Fields:
    if name not in categories:
        return {}
    return {field[0]: field for field in categories[name] if type(field) is list}


def _numbers(field: Tree, limit: int = 2**64) -> list[int]:
    try:
        numbers = list(map(int, field[1:]))
    except ValueError:
        numbers = [_any_base(atom) for atom in field[1:]]
    if numbers and not (min(numbers) >= 0 and max(numbers) < limit):
        raise Garbage(f"its {field[0]} is not a whole number from 0 to {limit - 1:,}")
    return numbers


def _any_base(atom: str) -> int:
    """-1 if it is no number."""
    try:
        return int(atom, 16 if atom[:2] in ("0x", "0X") else 10)
    except ValueError:
        return -1


def _number(fields: _Fields, name: str, limit: int = 2**64) -> int:
    if name not in fields:
        return 0
    atom = fields[name][1]
    # Most of a sample is single decimal numbers, so they take the short way.
    return number if atom.isdecimal() and (number := int(atom)) < limit else _numbers(fields[name], limit)[0]


def _text(atom: str) -> str:
    return _UNSAFE_TEXT.sub("_", from_atom(atom)[:64])


def _add_memory(gauges: Values, categories: Categories) -> None:
    memory, swap = _fields(categories, "meminfo"), _fields(categories, "swapinfo")
    if "total" in memory:
        # The positional dialect gives its page size, and counts quarters of a page.
        unit_kib = _number(memory, "pagesize", 2**32) / 4096 or 4
        for field, name in _MEMORY:
            gauges[name] = _number(memory, field, 2**44) * unit_kib
        # Ganglia draws no memory graph without this one.
        cached_pages = _number(_fields(categories, "vmstat"), "nr_file_pages", 2**44)
        gauges["mem_cached"] = _number(swap, "pagecache", 2**44) * 4 or cached_pages * 4 * unit_kib
        if "available" in memory:
            gauges["mem_available"] = _number(memory, "available", 2**44) * unit_kib
    if "total" in swap:
        gauges["swap_total"] = total = _number(swap, "total", 2**44) * 4
        gauges["swap_free"] = max(0, total - _number(swap, "used") * 4)


def _add_disks(gauges: Values, disks: _Fields) -> None:
    if "size" not in disks or "available" not in disks:
        return
    sizes = _numbers(disks["size"], 2**48)
    kinds = disks["fstype"][1:] if "fstype" in disks else [""] * len(sizes)
    total = free = 0
    fullest = 0.0
    for size, available, kind in zip(sizes, _numbers(disks["available"]), kinds, strict=False):
        if size and available <= size and kind not in _NOT_DISKS:
            total += size
            free += available
            fullest = max(fullest, 1 - available / size)
    if total:
        gauges["part_max_used"] = 100 * fullest
    # Supermon's own blocks differ in size from one file system to the next, and it does not say how.
    if total and (block_bytes := _number(disks, "blocksize", 2**24)):
        gauges["disk_total"], gauges["disk_free"] = total * block_bytes / 1e9, free * block_bytes / 1e9


def _interfaces(network: _Fields) -> dict[str, tuple[int, ...]]:
    if "name" not in network:
        return {}
    names = network["name"][1:]
    columns = [
        _numbers(network[field]) if field in network else [0] * len(names)
        for field in ("rxbytes", "rxpackets", "txbytes", "txpackets")
    ]
    interfaces = dict(zip(names, zip(*columns, strict=True), strict=True))
    interfaces.pop("lo", None)
    return interfaces


def _extras(categories: Categories) -> Values:
    """Whatever is a number with a safe name. The rest is not Raccoon's to judge, and is passed over."""
    extras: Values = {}
    for category in sorted(categories.keys() - _KNOWN):
        for field in categories[category]:
            if type(field) is not list or not field or field[0] in ("mask", "node"):
                continue
            for index, atom in enumerate(field[1 : MAX_EXTRA_METRICS + 1]):
                name = f"{category}_{field[0]}" + (f"_{index}" if len(field) > 2 else "")
                with contextlib.suppress(ValueError, TypeError, OverflowError):
                    value = float(int(atom, 16) if atom[:2] == "0x" else atom)
                    if abs(value) < 1e20 and _METRIC_NAME.fullmatch(name):
                        extras[name] = value
                if len(extras) == MAX_EXTRA_METRICS:
                    return extras
    return extras
