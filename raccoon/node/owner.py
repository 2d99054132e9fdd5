"""Watching a workstation for its owner's claim on it."""

import contextlib
import glob
import math
import os
import time
from collections.abc import Iterable
from datetime import datetime
from zoneinfo import ZoneInfo

import psutil

from raccoon.model.node_policy import Availability
from raccoon.model.units import format_duration, format_size
from raccoon.node import members
from raccoon.node.lease import Lease, clock
from raccoon.policy.hours import opens_at
from raccoon.system.processes import proportional_bytes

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

    def sample(self, conditions: Iterable[Availability], leases: Iterable[Lease]) -> None:
        """Measure what these conditions ask about, leaving out the leases' own processes."""
        conditions, leases = list(conditions), list(leases)
        own = [process for lease in leases for process in lease.members]
        if any(availability.idle_seconds for availability in conditions):
            self._watch_input()
        if any(availability.max_load for availability in conditions):
            with open("/proc/loadavg") as file:
                self._load.add(file.read(), members.running_threads(own), clock())
        if any(availability.free_memory_bytes for availability in conditions):
            self._free_memory_bytes = psutil.virtual_memory().available + sum(map(proportional_bytes, own))
        if any(availability.free_swap_bytes for availability in conditions):
            self._free_swap_bytes = psutil.swap_memory().free + members.swapped_bytes(own)

    def claim(self, availability: Availability) -> str:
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
