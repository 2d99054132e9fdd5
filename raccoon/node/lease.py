"""One lease on this node: its record, its clock, its usage, and what is being done to its processes."""

import contextlib
import json
import os
import shutil
import signal
import time
from collections.abc import Collection, Mapping
from typing import Any

from raccoon.model.lease import Action, Phase, Report, Terms
from raccoon.model.text import to_bytes
from raccoon.model.units import format_duration, format_size
from raccoon.node import members
from raccoon.node.members import Census, Key, Login, Members
from raccoon.system import processes
from raccoon.system.files import private
from raccoon.system.processes import Process

RECORD_SUFFIX = ".json"
_SAVED = (
    *("cores", "closed_cpu_seconds", "earlier_priorities", "frozen"),
    *("had_prologue", "is_used", "_used_seconds", "_running_since"),
)


def clock() -> float:
    """Setting the time does not move it, and it runs on while a workstation sleeps."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


class Lease:
    def __init__(self, terms: Terms, leases_folder: str) -> None:
        self.terms = terms
        self.report = Report(terms.id)
        self.folder = f"{leases_folder}/{terms.id}"
        self.steps: dict[Key, float] = {}  # the CPU seconds of each, with its descendants
        self.connections: set[Key] = set()  # the sshd processes that carry its steps
        self.closed_cpu_seconds = 0.0
        self.cores: list[int] = []
        self.earlier_priorities: dict[str, int] | None = None  # set while it is reniced
        self.frozen = False
        self.had_prologue = False
        self.is_used = False  # whether any process has come in
        self.members: list[Process] = []
        self.resident_bytes = 0
        self._finder = Members(terms.id, terms.uid)
        self._used_seconds = 0.0
        self._running_since: float | None = clock()

    @classmethod
    def load(cls, leases_folder: str, record: Mapping[str, Any]) -> "Lease":
        lease = cls(Terms(**record["terms"]), leases_folder)
        lease.report = Report(**record["report"])
        lease.steps = {(pid, start): seconds for pid, start, seconds in record["steps"]}
        lease.connections = {(pid, start) for pid, start in record["connections"]}
        for name in _SAVED:
            setattr(lease, name, record[name])
        return lease

    def save(self) -> None:
        """Not synced, since a reboot ends the processes too."""
        record = {name: getattr(self, name) for name in _SAVED} | {
            "terms": self.terms._asdict(),
            "report": self.report._asdict(),
            "steps": [(*key, seconds) for key, seconds in self.steps.items()],
            "connections": list(self.connections),
        }
        replace_file(self.folder + RECORD_SUFFIX, record)

    def remove(self) -> None:
        with contextlib.suppress(OSError):
            os.unlink(self.folder + RECORD_SUFFIX)

    def deliver(self, files: Mapping[str, str]) -> None:
        """Write the job's files where only its user can read them."""
        self._make_folder()
        for name, text in files.items():
            with open(f"{self.folder}/{os.path.basename(name)}", "wb", opener=private) as file:
                file.write(to_bytes(text))
                os.fchmod(file.fileno(), 0o700)
                os.fchown(file.fileno(), self.terms.uid, -1)

    def scratch(self, node: str) -> str:
        self._make_folder()
        path = f"{self.folder}/{node}"
        with contextlib.suppress(FileExistsError):
            os.mkdir(path, 0o700)
            os.chown(path, self.terms.uid, -1)
        return path

    def _make_folder(self) -> None:
        os.makedirs(self.folder, exist_ok=True)
        os.chmod(self.folder, 0o711)

    def remove_files(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    @property
    def is_live(self) -> bool:
        return self.report.phase in (Phase.PROLOGUE, Phase.READY)

    def amend(self, terms: Terms, restart_clock: bool) -> None:
        self._used_seconds = 0.0 if restart_clock else self._elapsed_seconds()
        self._running_since = None if terms.suspended else clock()
        self.terms = terms

    def _elapsed_seconds(self) -> float:
        return self._used_seconds + (0 if self._running_since is None else clock() - self._running_since)

    @property
    def has_expired(self) -> bool:
        return self._elapsed_seconds() > self.terms.seconds

    def note(self, action: str, reason: str) -> None:
        self.report = self.report._replace(action=action, reason=reason, acted_at=time.time())

    def look(self, census: Census, logins: Collection[Login]) -> None:
        self.members = self._finder.find(census, self.steps, logins)
        self.resident_bytes = sum(process.resident_bytes for process in self.members)

    def close_step(self, key: Key, cpu_seconds: float, peak_bytes: int) -> None:
        if key in self.steps:
            self.closed_cpu_seconds += max(cpu_seconds, self.steps.pop(key))
            self._count(self.closed_cpu_seconds + sum(self.steps.values()), peak_bytes)

    def _count(self, cpu_seconds: float, memory_bytes: int) -> None:
        self.report = self.report._replace(
            cpu_seconds=max(self.report.cpu_seconds, cpu_seconds),
            peak_memory_bytes=max(self.report.peak_memory_bytes, memory_bytes),
        )

    def measure(self, census: Census) -> str | None:
        """Bring the usage up to date with the last look, and say which limit it is over."""
        strays = set(self.members)
        for key in list(self.steps):
            if (step := census.by_key.get(key)) is None:
                self.close_step(key, 0, 0)
                continue
            tree = census.below([step])
            strays.difference_update(tree)
            self.steps[key] = max(self.steps[key], step.cpu_seconds + sum(process.cpu_seconds for process in tree))
        memory, limit = self.resident_bytes, self.terms.memory_bytes
        if memory > self.report.peak_memory_bytes or 0 < limit < memory:
            # Resident sizes count shared pages once for each process.
            memory = sum(map(processes.proportional_bytes, self.members))
        stray_seconds = sum(process.cpu_seconds for process in strays)
        self._count(self.closed_cpu_seconds + sum(self.steps.values()) + stray_seconds, memory)
        if 0 < limit < memory:
            return f"it used {format_size(memory)}, over its memory limit of {format_size(limit)}"
        if 0 < self.terms.cpu_seconds < self.report.cpu_seconds:
            return f"it reached its CPU-time limit of {format_duration(self.terms.cpu_seconds)}"
        return None

    @property
    def must_freeze(self) -> bool:
        is_paused = self.terms.suspended or self.report.action == Action.STOP
        return is_paused and self.is_live and not self.terms.is_stopping

    @property
    def is_restrained(self) -> bool:
        """Whether its processes are, or should be, other than left to run."""
        return self.must_freeze or self.frozen or self.earlier_priorities is not None or bool(self.report.action)

    def restrain(self) -> bool:
        """Stop, continue, renice or restore the members. Returns whether any were still running and had to stop."""
        if self.report.action == Action.RENICE:
            self.earlier_priorities = self.earlier_priorities or {}
            members.lower_priority(self.members, self.earlier_priorities)
        elif self.earlier_priorities is not None:
            members.restore_priority(self.members, self.earlier_priorities)
            self.earlier_priorities = None
        if self.frozen and not self.must_freeze:
            members.thaw(self.members)
        self.frozen = self.must_freeze
        running = [process for process in self.members if self.frozen and process.state not in "TtZD"]
        processes.send(self.members if self.frozen else (), signal.SIGSTOP)
        return bool(running)


def replace_file(path: str, content: object) -> None:
    with open(f"{path}.new", "w", opener=private) as file:
        file.write(json.dumps(content))
    os.rename(f"{path}.new", path)
