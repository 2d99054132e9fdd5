"""Recent figures of the cluster and of each host, in bounded memory."""

import math
from array import array
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol

from raccoon.turns import in_turns

MAX_SAMPLES = 240
MAX_HOSTS = 4096  # with a history of their own
UNKNOWN = math.nan


class Reading(Protocol):
    """What the monitor knows of a host. Values have Ganglia's names and units."""

    @property
    def up(self) -> bool: ...
    @property
    def reason(self) -> str: ...
    @property
    def reported_at(self) -> float: ...
    @property
    def values(self) -> Mapping[str, float | str]: ...


class Figures(NamedTuple):
    """Of one host, or summed over several."""

    load: float = UNKNOWN
    cpus: float = UNKNOWN
    busy_cpus: float = UNKNOWN
    memory_bytes: float = UNKNOWN
    used_memory_bytes: float = UNKNOWN
    bytes_in: float = UNKNOWN  # a second
    bytes_out: float = UNKNOWN


_WIDTH = len(Figures._fields)


def figures_of(host: Reading | None) -> Figures:
    if host is None or not host.values:
        return Figures()
    values = host.values

    def read(name: str, otherwise: float = UNKNOWN) -> float:
        return float(values.get(name, otherwise))

    cpus, total = read("cpu_num"), read("mem_total")
    free = read("mem_available", read("mem_free") + read("mem_cached", 0) + read("mem_buffers", 0))
    busy = cpus * (100 - read("cpu_idle") - read("cpu_wio", 0)) / 100
    return Figures(
        read("load_one"), cpus, busy, total * 1024, (total - free) * 1024, read("bytes_in"), read("bytes_out")
    )


def _sum(values: Iterable[float]) -> float:
    known = [value for value in values if not math.isnan(value)]
    return sum(known) if known else UNKNOWN


class Sample(NamedTuple):
    at: float
    total: Figures
    allocated_cpus: int
    queued_jobs: int
    places: Mapping[str, int]  # of hosts in `packed`; samples share it while the hosts stay the same
    packed: Sequence[float]

    def of(self, name: str) -> Figures:
        place = self.places.get(name)
        return Figures() if place is None else Figures(*self.packed[place : place + _WIDTH])


class History:
    def __init__(self) -> None:
        self.samples: deque[Sample] = deque(maxlen=MAX_SAMPLES)

    def add(
        self, at: float, hosts: Mapping[str, Reading], local: Iterable[str], allocated_cpus: int, queued: int
    ) -> None:
        """The `local` nodes are all one machine, which counts once in the totals."""
        while self.samples and self.samples[-1].at >= at:  # the clock was set back
            self.samples.pop()
        repeats = set([name for name in local if name in hosts and hosts[name].values][1:])
        places: dict[str, int] = {}
        packed, counted = array("f"), array("d")
        for name, host in in_turns(hosts.items()):
            figures = figures_of(host)
            if len(places) < MAX_HOSTS:
                places[name] = len(packed)
                packed.extend(figures)
            if name not in repeats:
                counted.extend(figures)
        total = Figures(*(_sum(counted[column::_WIDTH]) for column in in_turns(range(_WIDTH))))
        shared = self.samples[-1].places if self.samples and self.samples[-1].places == places else places
        self.samples.append(Sample(at, total, allocated_cpus, queued, shared, packed))
