"""This machine's figures, as the categories of Supermon's named-field dialect. docs/supermon.md lists them."""

import contextlib
import os
import time
from collections.abc import Iterable, Mapping
from pathlib import Path

import psutil

from raccoon.metrics.atoms import to_atom

Fields = Mapping[str, Iterable[object]]

_PAGE_BYTES = 4096  # the dialect's unit, whatever this machine's page size
_TICKS_PER_SECOND = 100
_LOAD_SCALE = 2048


def category(name: str, fields: Fields) -> str:
    lists = (" ".join(to_atom(str(value)) for value in (field, *values)) for field, values in fields.items())
    return f"({name} {''.join(f'({text})' for text in lists)})"


def sample() -> str:
    memory, swap = psutil.virtual_memory(), psutil.swap_memory()
    cpus = psutil.cpu_times(percpu=True)
    categories: dict[str, Fields] = {
        "cpuinfo": {
            state: [round(getattr(cpu, state) * _TICKS_PER_SECOND) for cpu in cpus]
            for state in ("user", "nice", "system", "idle", "iowait", "irq", "softirq", "steal")
        },
        "avenrun": {"avenrun": [round(load * _LOAD_SCALE) for load in psutil.getloadavg()]},
        "time": {
            "timestamp": [hex(int(time.time() * 1000))],
            "jiffies": [int(time.clock_gettime(time.CLOCK_BOOTTIME) * _TICKS_PER_SECOND)],
        },
        "netinfo": _network(),
        "meminfo": _pages(
            total=memory.total,
            free=memory.free,
            buffer=memory.buffers,
            shared=memory.shared,
            available=memory.available,
        ),
        "swapinfo": _pages(total=swap.total, used=swap.used, pagecache=memory.cached),
        "fsinfo": _file_systems(),
        "sysinfo": _system(),
    }
    return "".join(category(name, fields) for name, fields in categories.items())


def _pages(**sizes: int) -> Fields:
    return {name: [size // _PAGE_BYTES] for name, size in sizes.items()}


def _network() -> Fields:
    interfaces = psutil.net_io_counters(pernic=True, nowrap=False)
    # A bond or a bridge counts the traffic of its members a second time, and so does a VLAN.
    stacked = {link.parent.name for link in Path("/sys/class/net").glob("*/lower_*")}
    counters = {name: counts for name, counts in interfaces.items() if name not in stacked}
    return {
        "name": counters,
        "rxbytes": [counts.bytes_recv for counts in counters.values()],
        "rxpackets": [counts.packets_recv for counts in counters.values()],
        "txbytes": [counts.bytes_sent for counts in counters.values()],
        "txpackets": [counts.packets_sent for counts in counters.values()],
    }


def _file_systems() -> Fields:
    """Local, writable ones only: asking a network file system can hang, and a read-only image is always full."""
    usage = {}
    for partition in psutil.disk_partitions():
        if partition.device not in usage and "rw" in partition.opts.split(","):
            with contextlib.suppress(OSError):
                usage[partition.device] = psutil.disk_usage(partition.mountpoint)
    return {
        "devname": usage,
        "size": [disk.total // _PAGE_BYTES for disk in usage.values()],
        "available": [disk.free // _PAGE_BYTES for disk in usage.values()],
        "blocksize": [_PAGE_BYTES],
    }


def _system() -> Fields:
    system = os.uname()
    # psutil would have to read every process to count the running ones.
    running, total = Path("/proc/loadavg").read_text().split()[3].split("/")
    return {
        "os": [system.sysname],
        "release": [system.release],
        "arch": [system.machine],
        "boottime": [int(psutil.boot_time())],
        "cpus": [len(os.sched_getaffinity(0))],
        "gpus": [_gpu_count()],
        "running": [max(0, int(running) - 1)],  # less the sampler itself
        "processes": [total],
        "counterbits": [64 if "64" in system.machine or system.machine == "s390x" else 32],
    }


def _gpu_count() -> int:
    """NVIDIA's devices, which `CUDA_VISIBLE_DEVICES` numbers."""
    return len(list(Path("/dev").glob("nvidia[0-9]*")))
