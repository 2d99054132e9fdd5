"""Watching a workstation for its owner's claim on it."""

import contextlib
import glob
import math
import os
import time
from collections.abc import Iterable, Sequence
from datetime import datetime
from zoneinfo import ZoneInfo

import psutil

from raccoon.execution.records import uptime
from raccoon.execution.spool import DamagedFileError, Entry
from raccoon.model.node_policy import Availability
from raccoon.model.units import format_duration, format_size
from raccoon.policy.hours import opens_at
from raccoon.system import processes

_INPUT_DEVICES = "/dev/input/event*"
# That of the kernel's one-minute load average.
_LOAD_SECONDS = 60


class LoadAverage:
    """A one-minute average of the runnable threads that are not Raccoon's."""

    def __init__(self) -> None:
        self.value = 0.0
        self._sampled_at: float | None = None

    def add(self, loadavg: str, own_threads: int, now: float) -> None:
        """`loadavg` is the text of /proc/loadavg."""
        average, _, _, threads, _ = loadavg.split()
        # The daemon is itself running as it asks.
        others = max(0, int(threads.partition("/")[0]) - 1 - own_threads)
        if self._sampled_at is None:
            self.value = min(max(0, float(average) - own_threads), others)
        else:
            self.value = others + (self.value - others) * math.exp((self._sampled_at - now) / _LOAD_SECONDS)
        self._sampled_at = now


class OwnerWatch:
    def __init__(self) -> None:
        self._devices: dict[str, int] = {}
        self._input_at = -math.inf
        self._active_at = -math.inf
        self._load = LoadAverage()
        self._free_memory_bytes = self._free_swap_bytes = 0

    def unavailable_nodes(
        self, watched: Sequence[tuple[list[str], Availability]], jobs: Iterable[Entry]
    ) -> dict[str, str]:
        """Say why each node that its owner has a claim on is not available. It may block."""
        self._sample([availability for _, availability in watched], jobs)
        claims = [(names, self._claim(availability)) for names, availability in watched]
        return {name: claim for names, claim in claims if claim for name in names}

    def _sample(self, conditions: Sequence[Availability], jobs: Iterable[Entry]) -> None:
        """Measure what these conditions ask about, leaving out the jobs' own processes."""
        weighs_jobs = any(each.max_load or each.free_memory_bytes or each.free_swap_bytes for each in conditions)
        own = _processes_of(jobs) if weighs_jobs else []
        if any(availability.idle_seconds for availability in conditions):
            self._watch_input()
        if any(availability.max_load for availability in conditions):
            with open("/proc/loadavg") as file:
                self._load.add(file.read(), processes.running_threads(own), uptime())
        if any(availability.free_memory_bytes for availability in conditions):
            self._free_memory_bytes = psutil.virtual_memory().available + sum(map(processes.proportional_bytes, own))
        if any(availability.free_swap_bytes for availability in conditions):
            self._free_swap_bytes = psutil.swap_memory().free + sum(map(processes.swapped_bytes, own))

    def _claim(self, availability: Availability) -> str:
        """Why the node is not available, or nothing. The words stay the same for as long as the cause does."""
        now = time.time()
        if (opening := opens_at(availability, now)) is not None:
            zone = ZoneInfo(availability.timezone) if availability.timezone else None
            when = f"{datetime.fromtimestamp(opening, zone):%a %H:%M %Z}".strip()
            return f"it is outside its hours until {when}"
        if availability.idle_seconds and now - self._last_activity(availability) < availability.idle_seconds:
            return f"its owner has used it in the last {format_duration(availability.idle_seconds)}"
        if 0 < availability.max_load < self._load.value:
            return f"its owner's load is over {availability.max_load:g}"
        if self._free_memory_bytes < availability.free_memory_bytes:
            return f"it has under {format_size(availability.free_memory_bytes)} of RAM free"
        if self._free_swap_bytes < availability.free_swap_bytes:
            return f"it has under {format_size(availability.free_swap_bytes)} of swap free"
        return ""

    def _last_activity(self, availability: Availability) -> float:
        moments = [self._active_at]
        for path in (path for pattern in availability.activity_files for path in glob.glob(pattern)):
            with contextlib.suppress(OSError):
                moments.append(os.stat(path).st_mtime)
        return max(moments)

    def _watch_input(self) -> None:
        # Reading an input device leaves its times alone, so under X or Wayland only its events show activity.
        for path in glob.glob(_INPUT_DEVICES):
            try:
                if path not in self._devices:
                    self._devices[path] = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
                    # Nothing is known of the time before.
                    self._input_at = time.time()
                while os.read(self._devices[path], 65536):
                    self._input_at = time.time()
            except BlockingIOError:
                continue
            except OSError:
                if path in self._devices:
                    os.close(self._devices.pop(path))
        moments = [self._input_at]
        # Only login terminals: MPI gives each rank a terminal too.
        for login in psutil.users():
            with contextlib.suppress(OSError):
                moments += [os.stat(f"/dev/{login.terminal}").st_atime] if login.terminal else []
        self._active_at = max(moments)


def _processes_of(jobs: Iterable[Entry]) -> list[processes.Process]:
    """Find the jobs' shepherds and steps, and all that those have started."""
    roots = set()
    for entry in jobs:
        roots.add(entry.shepherd())
        with contextlib.suppress(DamagedFileError):
            roots.update(map(processes.find, entry.read_claim().processes))
    alive = [process for process in roots if process is not None]
    return [*alive, *processes.descendants([process.pid for process in alive])]
