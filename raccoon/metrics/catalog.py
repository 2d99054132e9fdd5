"""How Ganglia is told of each metric. Names and units are gmond's wherever gmond has the metric."""

from typing import NamedTuple


class Kind(NamedTuple):
    type: str
    units: str
    # Fixed, because a cluster summary keeps the decimals of the first value that gmetad saw.
    format: str
    group: str
    slope: str = "both"


def _each(names: str, kind: Kind) -> dict[str, Kind]:
    return dict.fromkeys(names.split(), kind)


STANDARD = {
    **_each("load_one load_five load_fifteen", Kind("float", " ", "%.2f", "load")),
    **_each("cpu_user cpu_nice cpu_system cpu_idle cpu_wio cpu_steal", Kind("float", "%", "%.1f", "cpu")),
    "cpu_num": Kind("uint16", "CPUs", "%d", "cpu", "zero"),
    "gpu_num": Kind("uint16", "GPUs", "%d", "system", "zero"),
    **_each("mem_total swap_total", Kind("float", "KB", "%.0f", "memory", "zero")),
    **_each(
        "mem_free mem_available mem_cached mem_buffers mem_shared swap_free", Kind("float", "KB", "%.0f", "memory")
    ),
    **_each("bytes_in bytes_out", Kind("float", "bytes/sec", "%.2f", "network")),
    **_each("pkts_in pkts_out", Kind("float", "packets/sec", "%.2f", "network")),
    **_each("disk_total disk_free", Kind("double", "GB", "%.3f", "disk")),
    "part_max_used": Kind("float", "%", "%.1f", "disk"),
    **_each("proc_run proc_total", Kind("uint32", " ", "%d", "process")),
    "boottime": Kind("uint32", "s", "%d", "system", "zero"),
    **_each("os_name os_release machine_type", Kind("string", "", "%s", "system", "zero")),
}
_BATCH_PROCESSORS = Kind("uint32", "CPUs", "%d", "batch")
_BATCH_JOBS = Kind("uint32", "jobs", "%d", "batch")
_EXTRA = Kind("double", " ", "%.3f", "supermon")


def is_reserved(name: str) -> bool:
    """Whether the name is Raccoon's own, which a source's unknown category may not take."""
    return name in STANDARD or name.startswith("batch_")


def kind_of(name: str) -> Kind:
    if name.startswith("batch_"):
        return _BATCH_PROCESSORS if name.startswith("batch_cpus_") else _BATCH_JOBS
    return STANDARD.get(name, _EXTRA)
