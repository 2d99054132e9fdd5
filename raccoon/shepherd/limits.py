"""Memory and CPU-time limits, enforced by sampling the shepherd's descendants."""

import resource

from raccoon.model.units import format_duration, format_size
from raccoon.system import processes

SAMPLE_SECONDS = 1.0


class Meter:
    def __init__(self, memory_bytes: int, cpu_seconds: float) -> None:
        self._memory_limit, self._cpu_limit = memory_bytes, cpu_seconds
        self._peak_bytes = self._largest_reaped_bytes = 0
        self._reaped_seconds = 0.0

    @property
    def has_limits(self) -> bool:
        return bool(self._memory_limit or self._cpu_limit)

    def breach(self) -> str | None:
        """Take a sample, and say which limit it is over."""
        tree = processes.own_descendants()
        memory = sum(process.resident_bytes for process in tree)
        if memory > self._peak_bytes:
            # Resident sizes count shared pages once for each process.
            memory = sum(map(processes.proportional_bytes, tree))
            self._peak_bytes = max(self._peak_bytes, memory)
        if 0 < self._memory_limit < memory:
            return f"it used {format_size(memory)}, over its memory limit of {format_size(self._memory_limit)}"
        if 0 < self._cpu_limit < self._reaped_seconds + sum(process.cpu_seconds for process in tree):
            return f"it reached its CPU-time limit of {format_duration(self._cpu_limit)}"
        return None

    def add_reaped(self, usage: resource.struct_rusage) -> None:
        self._reaped_seconds += usage.ru_utime + usage.ru_stime
        self._largest_reaped_bytes = max(self._largest_reaped_bytes, usage.ru_maxrss * 1024)

    def totals(self) -> tuple[float, int]:
        """CPU seconds and peak bytes of the processes that have ended."""
        return self._reaped_seconds, max(self._peak_bytes, self._largest_reaped_bytes)
