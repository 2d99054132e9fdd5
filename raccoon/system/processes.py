"""Finding, measuring and signalling a tree of processes through /proc."""

import contextlib
import ctypes
import functools
import os
import signal
from collections.abc import Iterable
from typing import NamedTuple

_PR_SET_NAME = 15
_PR_SET_CHILD_SUBREAPER = 36
_TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")
_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
_KERNEL_LISTS_CHILDREN = os.path.exists("/proc/thread-self/children")
_prctl = ctypes.CDLL(None, use_errno=True).prctl


class Process(NamedTuple):
    pid: int
    start_ticks: int
    parent: int
    session: int
    state: str
    cpu_seconds: float  # its own, and that of the children that it has waited for
    resident_bytes: int

    @property
    def key(self) -> tuple[int, int]:
        """Names one process for the whole of a boot."""
        return self.pid, self.start_ticks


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


def is_alive(key: tuple[int, int]) -> bool:
    process = inspect(key[0])
    return process is not None and process.key == key and process.state != "Z"


def everyone() -> list[Process]:
    return [process for name in os.listdir("/proc") if name.isdigit() and (process := inspect(int(name)))]


def descendants(roots: Iterable[int], among: list[Process]) -> list[Process]:
    """Parents come before their children."""
    children: dict[int, list[Process]] = {}
    for process in among:
        children.setdefault(process.parent, []).append(process)
    found = [child for root in roots for child in children.pop(root, ())]
    for process in found:
        found += children.pop(process.pid, ())
    return found


def own_descendants() -> list[Process]:
    """Parents come first. If hundreds of shepherds each read all of /proc, they would fill the machine."""
    if not _KERNEL_LISTS_CHILDREN:
        return descendants([os.getpid()], everyone())
    parents, found = [os.getpid()], []
    for parent in parents:
        for pid in _children_of(parent):
            # Its parent may have died meanwhile, but a process with some other parent has only taken over the pid.
            if (process := inspect(pid)) and process.parent in (parent, parents[0]):
                parents.append(pid)
                found.append(process)
    return found


def _children_of(pid: int) -> list[int]:
    try:
        threads = os.listdir(f"/proc/{pid}/task")
    except OSError:
        return []
    return [int(child) for thread in threads for child in _read(pid, f"task/{thread}/children").split()]


def has_variable(process: Process, name: str, value: str) -> bool:
    return f"{name}={value}".encode() in _read(process.pid, "environ").split(b"\0")


def proportional_bytes(process: Process) -> int:
    """Memory with each shared page divided among its users. Slower to read than the resident size."""
    _, found, rest = _read(process.pid, "smaps_rollup").partition(b"\nPss:")
    return int(rest.split(maxsplit=1)[0]) * 1024 if found else process.resident_bytes


def send(processes: Iterable[Process], signum: int) -> None:
    """Signal these processes, and no stranger that has since been given one of their pids."""
    for process in processes:
        if (now := inspect(process.pid)) and now.key == process.key:
            _kill(process.pid, signum)


def _kill(pid: int, signum: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(pid, signum)


def send_to_descendants(*signums: int) -> None:
    tree = own_descendants()
    # With hidepid, /proc has no entry for one that is not dumpable. A child's pid stays its own until it is reaped.
    hidden = [pid for pid in _children_of(os.getpid()) if inspect(pid) is None]
    for signum in signums:
        send(tree, signum)
        for pid in hidden:
            _kill(pid, signum)


def freeze() -> None:
    """Stop every descendant, also those forked meanwhile. Parents go first, so that no shell sees a child stop."""
    stopped: set[int] = set()
    while running := [process for process in own_descendants() if process.pid not in stopped]:
        send(running, signal.SIGSTOP)
        stopped.update(process.pid for process in running)


def thaw() -> None:
    send(reversed(own_descendants()), signal.SIGCONT)
