"""Which processes belong to a lease, and what can be done to them. They are never picked by uid alone."""

import contextlib
import os
import re
import signal
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from raccoon.shepherd.records import TAG_VARIABLE
from raccoon.system import processes
from raccoon.system.processes import Process, name_of

Key = tuple[int, int]  # a pid and its start time
LOWEST_PRIORITY = 19
CONNECTION_VARIABLE = "SSH_CONNECTION"
_MARK = re.compile(f"\0((?:{TAG_VARIABLE}|{CONNECTION_VARIABLE})=[^\0]*)")


class Login(NamedTuple):
    """An SSH connection that the PAM check let in."""

    pid: int  # of its sshd
    start_ticks: int
    uid: int
    connection: str  # the addresses and ports, which sshd puts in the environment of all that it starts

    @property
    def key(self) -> Key:
        return self.pid, self.start_ticks

    @property
    def mark(self) -> str:
        return f"{CONNECTION_VARIABLE}={self.connection}"


def _proc_text(path: str) -> str:
    try:
        with open(f"/proc/{path}", encoding="utf-8", errors="replace") as file:
            return file.read()
    except OSError:
        return ""


def _status_number(pid: int, field: str) -> int | None:
    _, found, rest = _proc_text(f"{pid}/status").partition(f"\n{field}:")
    return int(rest.split(maxsplit=1)[0]) if found else None


def uid_of(pid: int) -> int | None:
    return _status_number(pid, "Uid")


def sshd_above(pid: int) -> Process | None:
    """The sshd that serves the connection through which this process came."""
    process = processes.inspect(pid)
    while process is not None and not name_of(process.pid).startswith("sshd"):
        process = processes.inspect(process.parent)
    return process


class Census:
    """The machine's processes at one moment."""

    def __init__(self) -> None:
        self.everyone = processes.everyone()
        self.by_key = {process.key: process for process in self.everyone}
        self._variables: dict[int, list[str]] = {}

    def variables(self, process: Process) -> list[str]:
        """Those of its variables that can mark it."""
        if process.pid not in self._variables:
            self._variables[process.pid] = _MARK.findall("\0" + _proc_text(f"{process.pid}/environ"))
        return self._variables[process.pid]

    def present(self, keys: Iterable[Key]) -> list[Process]:
        return [self.by_key[key] for key in keys if key in self.by_key]

    def below(self, roots: Iterable[Process]) -> list[Process]:
        return processes.descendants([root.pid for root in roots], self.everyone)


class Members:
    """Steps are subreapers, so their descendants are the job. If a step is killed, the job's tag finds the rest."""

    def __init__(self, tag: str, uid: int) -> None:
        self._tag, self._uid = tag, uid
        self._known: set[Key] = set()

    def find(self, census: Census, steps: Collection[Key], logins: Collection[Login] = ()) -> list[Process]:
        """Oldest first, so parents come before children. The steps, and what holds their sessions, are left out."""
        tag = f"{TAG_VARIABLE}={self._tag}"
        marks = {tag, *(login.mark for login in logins if login.connection)}
        marked = [p for p in census.everyone if p.key in self._known or self._has_mark(census, p, marks)]
        sshds = census.present(login.key for login in logins)
        marked += filter(self._is_users, census.below(sshds))
        roots = census.present(steps)
        carriers = {step.pid for step in roots}
        parents = {step.parent for step in roots}
        carriers |= {p.pid for p in marked if p.pid in parents and tag not in census.variables(p)}
        members = sorted(
            (process for process in {*marked, *census.below([*marked, *roots])} if process.pid not in carriers),
            key=lambda process: (process.start_ticks, process.pid),
        )
        self._known = {member.key for member in members}
        return members

    def _has_mark(self, census: Census, process: Process, marks: set[str]) -> bool:
        # Kernel threads have no memory. Anyone can copy a mark, so the uid has to agree.
        return (
            process.resident_bytes > 0 and not marks.isdisjoint(census.variables(process)) and self._is_users(process)
        )

    def _is_users(self, process: Process) -> bool:
        return uid_of(process.pid) == self._uid and not name_of(process.pid).startswith("sshd")


def logins_in_use(logins: Iterable[Login]) -> list[Login]:
    """Those that are open, or have left a process behind."""
    census = Census()
    marks = {mark for process in census.everyone for mark in census.variables(process)}
    return [login for login in logins if login.key in census.by_key or login.mark in marks]


def living(members: Iterable[Process]) -> list[Process]:
    return [process for process in members if process.state != "Z"]


def thaw(members: list[Process]) -> None:
    processes.send(reversed(members), signal.SIGCONT)


def _threads(members: Iterable[Process]) -> Iterator[int]:
    for process in members:
        with contextlib.suppress(OSError):
            yield from map(int, os.listdir(f"/proc/{process.pid}/task"))


def running_threads(members: Iterable[Process]) -> int:
    return sum(_proc_text(f"{tid}/task/{tid}/stat").rpartition(") ")[2][:1] == "R" for tid in _threads(members))


def swapped_bytes(members: Iterable[Process]) -> int:
    return sum(_status_number(process.pid, "VmSwap") or 0 for process in members) * 1024


def pin(members: Iterable[Process], cores: Collection[int]) -> None:
    for thread in _threads(members):
        with contextlib.suppress(OSError):
            os.sched_setaffinity(thread, cores)


def lower_priority(members: list[Process], before: dict[str, int]) -> None:
    """Adds what each thread had to `before`."""
    for thread in _threads(members):
        with contextlib.suppress(OSError):
            if (nice := os.getpriority(os.PRIO_PROCESS, thread)) != LOWEST_PRIORITY:
                before.setdefault(str(thread), nice)
                os.setpriority(os.PRIO_PROCESS, thread, LOWEST_PRIORITY)
    _set_session_priority(members, LOWEST_PRIORITY)


def restore_priority(members: list[Process], before: dict[str, int]) -> None:
    """Only root may. A thread that was born since gets the job's usual priority."""
    usual = min(before.values(), default=0)
    for thread in _threads(members):
        with contextlib.suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, thread, before.get(str(thread), usual))
    _set_session_priority(members, 0)


def _set_session_priority(members: list[Process], nice: int) -> None:
    # A desktop's kernel shares the processors between sessions first, and a thread's own value counts only within one.
    for process in members:
        if process.pid == process.session:
            with contextlib.suppress(OSError), open(f"/proc/{process.pid}/autogroup", "w") as file:
                file.write(str(nice))
