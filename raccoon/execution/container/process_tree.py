"""The container that needs nothing from the kernel but /proc. It finds the job's processes, and samples their use.

They are the descendants of the shepherd and of the job's steps, which are all subreapers and so keep even daemonised
ones. Where a login or a dead subreaper may have left others, they are the user's processes whose environment has the
job's tag or the login's connection. A process is never picked by its uid alone.
"""

import contextlib
import os
import resource
import signal
from collections.abc import Collection, Iterable

from raccoon.execution.records import Login, uptime
from raccoon.model.job import Usage
from raccoon.model.program import TAG_VARIABLE
from raccoon.model.reason import NO_REASON, Code, Reason
from raccoon.model.units import format_duration, format_size
from raccoon.protocol.leases import Lease
from raccoon.system import processes
from raccoon.system.processes import Key, Process

LOWEST_PRIORITY = 19
# By this age, a login's process has executed whatever gives it a job's tag.
_SETTLED_SECONDS = 10
# A job that is continued as fast as it is stopped must not hold the shepherd.
_FREEZE_ROUNDS = 10


class ProcessTree:
    def __init__(self, lease: Lease, spent: Usage) -> None:
        processes.become_subreaper()
        self._lease = lease
        self._steps: dict[Key, float] = {}  # those outside the shepherd's tree: the CPU seconds of each, with its own
        self._helpers: set[Key] = set()
        self._logins: Collection[Login] = ()
        self._may_have_orphans = False
        self._orphans: set[Key] = set()
        self._strangers: set[int] = set()  # pids that were looked at, and are not the job's
        self._ended_cpu_seconds = self._cpu_seconds = spent.cpu_seconds
        self._peak_bytes = spent.peak_memory_bytes
        self._earlier_priorities: dict[int, int] = {}  # by thread

    def enter(self) -> None:
        """A child of the shepherd is inside already."""

    def attach(self, step: Process) -> None:
        if not _is_descendant(step):
            self._steps.setdefault(step.key, 0.0)
            self._helpers.add(step.key)

    def detach(self, step: Process, peak_memory_bytes: int) -> None:
        if step.key in self._steps:
            self._ended_cpu_seconds += max(step.cpu_seconds, self._steps.pop(step.key))
            self._peak_bytes = max(self._peak_bytes, peak_memory_bytes)

    def leave_out(self, helper: Process) -> None:
        if not _is_descendant(helper):
            self._helpers.add(helper.key)

    def follow_logins(self, has_logins: bool, logins: Collection[Login]) -> None:
        self._may_have_orphans |= has_logins
        if logins != self._logins:
            self._logins, self._strangers = logins, set()

    def recover(self, known: Iterable[Key]) -> None:
        self._may_have_orphans = True
        self._orphans.update(known)

    def add_reaped(self, usage: resource.struct_rusage) -> None:
        self._ended_cpu_seconds += usage.ru_utime + usage.ru_stime
        self._peak_bytes = max(self._peak_bytes, usage.ru_maxrss * 1024)

    def _scan(self) -> tuple[list[Process], float]:
        """Find the job's processes, parents first, and the CPU seconds of those that are not under a step."""
        own = processes.descendants([os.getpid()])
        under_steps = []
        for key in list(self._steps):
            if (step := processes.find(key)) and step.state != "Z":
                tree = processes.descendants([step.pid])
                self._steps[key] = max(self._steps[key], sum(process.cpu_seconds for process in (step, *tree)))
                under_steps += tree
            else:
                self._ended_cpu_seconds += self._steps.pop(key)
                self._may_have_orphans = True
        found = {process.key for process in (*own, *under_steps)}
        orphans = [process for process in self._find_orphans() if process.key not in found]
        members = [process for process in (*own, *under_steps, *orphans) if process.key not in self._helpers]
        loose = (process for process in (*own, *orphans) if process.key not in self._helpers)
        return members, sum(process.cpu_seconds for process in loose)

    def _find_orphans(self) -> list[Process]:
        if not self._may_have_orphans:
            return []
        marks = {f"{TAG_VARIABLE}={self._lease.tag}", *(login.variable for login in self._logins if login.connection)}
        sshds = [login.pid for login in self._logins if processes.is_alive(login.key)]
        found = {process.key: process for process in processes.descendants(sshds) if self._is_users(process)}
        # Reading every process each time would fill a busy node, so those that are not the job's are read only once.
        pids = processes.pids()
        self._strangers &= pids
        candidates = list(filter(None, map(processes.inspect, pids - self._strangers)))
        for process in candidates:
            if process.key in self._orphans or (self._is_users(process) and marks & processes.variables(process)):
                found[process.key] = process
        leaders = {process.pid for process in found.values() if process.key not in self._helpers}
        found |= {process.key: process for process in candidates if process.session in leaders}
        found |= {process.key: process for process in processes.descendants([pid for pid, _ in found])}
        settled = uptime() - _SETTLED_SECONDS
        self._strangers |= {p.pid for p in candidates if p.key not in found and p.started_at < settled}
        self._orphans = found.keys() - self._helpers
        self._helpers = {key for key in self._helpers if key[0] in pids}
        return sorted(found.values(), key=lambda process: (process.start_ticks, process.pid))

    def _is_users(self, process: Process) -> bool:
        # Kernel threads have no memory. Anyone can copy a mark, so the uid has to agree.
        return (
            process.resident_bytes > 0
            and processes.uid_of(process.pid) == self._lease.uid
            and not processes.is_sshd(process)
        )

    def members(self) -> list[Process]:
        return [process for process in self._scan()[0] if process.state != "Z"]

    def sample(self) -> Reason:
        members, loose_seconds = self._scan()
        self._cpu_seconds = max(self._cpu_seconds, self._ended_cpu_seconds + sum(self._steps.values()) + loose_seconds)
        memory, limit = sum(process.resident_bytes for process in members), self._lease.memory_bytes
        if memory > self._peak_bytes or 0 < limit < memory:
            # Resident sizes count shared pages once for each process.
            memory = sum(map(processes.proportional_bytes, members))
            self._peak_bytes = max(self._peak_bytes, memory)
        if 0 < limit < memory:
            text = f"it used {format_size(memory)}, over its memory limit of {format_size(limit)}"
            return Reason(Code.MEMORY_LIMIT, text)
        if 0 < self._lease.cpu_seconds < self._cpu_seconds:
            return Reason(
                Code.CPU_LIMIT, f"it reached its CPU-time limit of {format_duration(self._lease.cpu_seconds)}"
            )
        return NO_REASON

    def usage(self) -> Usage:
        return Usage(max(self._cpu_seconds, self._ended_cpu_seconds + sum(self._steps.values())), self._peak_bytes)

    def freeze(self) -> None:
        """Stop every process, also those forked meanwhile. Parents go first, so that no shell sees a child stop."""
        stopped: set[Key] = set()
        for _ in range(_FREEZE_ROUNDS):
            if not (running := [process for process in self.members() if process.key not in stopped]):
                break
            processes.send(running, signal.SIGSTOP)
            stopped.update(process.key for process in running)

    def thaw(self) -> None:
        processes.send(reversed(self.members()), signal.SIGCONT)

    def renice(self, is_lowered: bool) -> None:
        """Only root can raise a priority again. A thread that was born meanwhile gets the job's usual one."""
        members, earlier = self.members(), self._earlier_priorities
        usual = min(earlier.values(), default=0)
        for thread in processes.threads(members):
            with contextlib.suppress(OSError):
                if is_lowered and (nice := os.getpriority(os.PRIO_PROCESS, thread)) != LOWEST_PRIORITY:
                    earlier.setdefault(thread, nice)
                os.setpriority(os.PRIO_PROCESS, thread, LOWEST_PRIORITY if is_lowered else earlier.pop(thread, usual))
        # A desktop's kernel shares the processors between sessions first; a thread's own value counts only within one.
        for process in members:
            if process.pid == process.session:
                with contextlib.suppress(OSError), open(f"/proc/{process.pid}/autogroup", "wb") as file:
                    file.write(b"%d" % (LOWEST_PRIORITY if is_lowered else 0))

    def pin(self, cores: Collection[int]) -> None:
        for thread in processes.threads(self.members()):
            with contextlib.suppress(OSError):
                os.sched_setaffinity(thread, cores)

    def signal(self, *numbers: int) -> None:
        self._strangers = set()  # a pid may have been used again
        members = self.members()
        for number in numbers:
            processes.send(members, number)
            processes.send_to_hidden_children(number)

    def kill(self) -> None:
        if self._may_have_orphans:
            # Killing a parent would hide its unmarked children, so the tree is frozen until it is all known.
            self.freeze()
        self.signal(signal.SIGKILL)


def _is_descendant(process: Process) -> bool:
    return any(ancestor.pid == os.getpid() for ancestor in processes.ancestors(process))
