"""Finding, measuring and signalling a tree of processes through /proc."""

import contextlib
import ctypes
import functools
import os
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

_PR_SET_NAME = 15
_PR_SET_CHILD_SUBREAPER = 36
_TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")
_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
_KERNEL_LISTS_CHILDREN = os.path.exists("/proc/thread-self/children")
_prctl = ctypes.CDLL(None, use_errno=True).prctl

Key = tuple[int, int]  # a pid and its start time, which name one process for the whole of a boot


class Process(NamedTuple):
    pid: int
    start_ticks: int
    parent: int
    session: int
    state: str
    cpu_seconds: float  # its own, and that of the children that it has waited for
    resident_bytes: int

    @property
    def key(self) -> Key:
        return self.pid, self.start_ticks

    @property
    def started_at(self) -> float:
        """Seconds after the boot."""
        return self.start_ticks / _TICKS_PER_SECOND


def become_subreaper() -> None:
    """Orphans then fall to this process, so that no descendant gets away by daemonising."""
    if _prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0))):
        raise OSError(ctypes.get_errno(), "cannot become a subreaper")


def set_name(name: str) -> None:
    """Name the calling thread for ps and top."""
    _prctl(_PR_SET_NAME, name.encode())


@functools.cache
def boot_id() -> str:
    with open("/proc/sys/kernel/random/boot_id", "rb") as file:
        return file.read().decode().strip()


def _read(pid: int, name: str) -> bytes:
    """Empty if the process is gone, or closed to us."""
    try:
        with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
            return file.readall()
    except OSError:
        return b""


def name_of(pid: int) -> str:
    return _read(pid, "comm").decode(errors="replace").strip()


def inspect(pid: int) -> Process | None:
    return from_stat(_read(pid, "stat"))


def from_stat(line: bytes) -> Process | None:
    if not line.endswith(b"\n"):
        return None
    # The name in parentheses may hold anything, even a parenthesis.
    pid, fields = int(line.partition(b" ")[0]), line.rpartition(b")")[2].split()
    cpu_seconds = sum(map(int, fields[11:15])) / _TICKS_PER_SECOND
    # A leader that has exited shows as a zombie while its other threads run on.
    state = "S" if fields[0] == b"Z" and int(fields[17]) > 1 else fields[0].decode()
    return Process(
        pid, int(fields[19]), int(fields[1]), int(fields[3]), state, cpu_seconds, int(fields[21]) * _PAGE_BYTES
    )


def find(key: Key) -> Process | None:
    process = inspect(key[0])
    return process if process is not None and process.key == key else None


def is_alive(key: Key) -> bool:
    process = find(key)
    return process is not None and process.state != "Z"


def own_stat() -> bytes:
    return _read(os.getpid(), "stat")


def own_key() -> Key:
    process = from_stat(own_stat())
    assert process is not None
    return process.key


def pids() -> set[int]:
    return {int(name) for name in os.listdir("/proc") if name.isdigit()}


def everyone() -> list[Process]:
    return list(filter(None, map(inspect, pids())))


def ancestors(process: Process) -> Iterator[Process]:
    while parent := inspect(process.parent):
        yield (process := parent)


def descendants(roots: Collection[int]) -> list[Process]:
    """List the processes below these pids, parents first."""
    # If hundreds of shepherds each read all of /proc, they would fill the machine.
    children_of = _listed_children if _KERNEL_LISTS_CHILDREN else _children_by_scanning().pop
    parents, seen, found = list(roots), set(roots), []
    for parent in parents:
        for pid in children_of(parent, []):
            # Its parent may have died meanwhile, but a process with some other parent has only taken over the pid.
            if pid not in seen and (process := inspect(pid)) and process.parent in seen:
                seen.add(pid)
                parents.append(pid)
                found.append(process)
    return found


def _listed_children(pid: int, otherwise: list[int]) -> list[int]:
    try:
        own_threads = os.listdir(f"/proc/{pid}/task")
    except OSError:
        return otherwise
    return [int(child) for thread in own_threads for child in _read(pid, f"task/{thread}/children").split()]


def _children_by_scanning() -> dict[int, list[int]]:
    children: dict[int, list[int]] = {}
    for process in everyone():
        children.setdefault(process.parent, []).append(process.pid)
    return children


def threads(processes: Iterable[Process]) -> Iterator[int]:
    for process in processes:
        with contextlib.suppress(OSError):
            yield from map(int, os.listdir(f"/proc/{process.pid}/task"))


def running_threads(processes: Iterable[Process]) -> int:
    return sum(_read(tid, f"task/{tid}/stat").rpartition(b") ")[2][:1] == b"R" for tid in threads(processes))


def variables(process: Process) -> set[str]:
    """Read the environment that a process was executed with, as NAME=VALUE."""
    return set(_read(process.pid, "environ").decode(errors="replace").split("\0"))


def _status_number(pid: int, field: bytes) -> int | None:
    _, found, rest = _read(pid, "status").partition(b"\n%s:" % field)
    return int(rest.split(maxsplit=1)[0]) if found else None


def uid_of(pid: int) -> int | None:
    return _status_number(pid, b"Uid")


def swapped_bytes(process: Process) -> int:
    return (_status_number(process.pid, b"VmSwap") or 0) * 1024


def proportional_bytes(process: Process) -> int:
    """Memory with each shared page divided among its users. Slower to read than the resident size."""
    _, found, rest = _read(process.pid, "smaps_rollup").partition(b"\nPss:")
    return int(rest.split(maxsplit=1)[0]) * 1024 if found else process.resident_bytes


def is_sshd(process: Process) -> bool:
    return name_of(process.pid).startswith("sshd")


def sshd_above(process: Process) -> Process | None:
    """Find the sshd that serves the connection through which this process came."""
    return next(filter(is_sshd, ancestors(process)), None)


def send(processes: Iterable[Process], signum: int) -> None:
    """Signal these processes, and no stranger that has since been given one of their pids."""
    for process in processes:
        if find(process.key):
            _kill(process.pid, signum)


def send_to_hidden_children(signum: int) -> None:
    """Signal the children that `hidepid` keeps out of /proc. A child's pid stays its own until it is reaped."""
    for pid in _listed_children(os.getpid(), []):
        if inspect(pid) is None:
            _kill(pid, signum)


def _kill(pid: int, signum: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(pid, signum)
