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
# Called by number, because conda's Python is built without it.
_SYS_PIDFD_SEND_SIGNAL = 424
_TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")
_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
_libc = ctypes.CDLL(None, use_errno=True)
_prctl, _syscall = _libc.prctl, _libc.syscall


class Process(NamedTuple):
    pid: int
    start_ticks: int  # with the pid, names one process for the whole of a boot
    parent: int
    session: int
    state: str
    cpu_seconds: float  # its own, and that of the children that it has waited for
    resident_bytes: int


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


def everyone() -> list[Process]:
    return [process for name in os.listdir("/proc") if name.isdigit() and (process := inspect(int(name)))]


def descendants(roots: Iterable[int], among: list[Process] | None = None) -> list[Process]:
    """Parents come before their children."""
    children: dict[int, list[Process]] = {}
    for process in everyone() if among is None else among:
        children.setdefault(process.parent, []).append(process)
    found = [child for root in roots for child in children.pop(root, ())]
    for process in found:
        found += children.pop(process.pid, ())
    return found


def has_variable(process: Process, name: str, value: str) -> bool:
    return f"{name}={value}".encode() in _read(process.pid, "environ").split(b"\0")


def proportional_bytes(process: Process) -> int:
    """Memory with each shared page divided among its users. Slower to read than the resident size."""
    _, found, rest = _read(process.pid, "smaps_rollup").partition(b"\nPss:")
    return int(rest.split(maxsplit=1)[0]) * 1024 if found else process.resident_bytes


def send(processes: Iterable[Process], signum: int) -> None:
    """Signal exactly these processes, never a stranger that has since been given one of their pids."""
    for process in processes:
        with contextlib.suppress(FileNotFoundError, ProcessLookupError, PermissionError):
            handle = os.open(f"/proc/{process.pid}", os.O_RDONLY | os.O_DIRECTORY)
            try:
                is_same = (now := inspect(process.pid)) and now.start_ticks == process.start_ticks
                if is_same and _syscall(*map(ctypes.c_long, (_SYS_PIDFD_SEND_SIGNAL, handle, signum, 0, 0))):
                    raise OSError(ctypes.get_errno(), f"cannot signal process {process.pid}")
            finally:
                os.close(handle)


def freeze(root: int) -> None:
    """Stop every descendant, also those forked meanwhile. Parents go first, so that no shell sees a child stop."""
    stopped: set[int] = set()
    while running := [process for process in descendants([root]) if process.pid not in stopped]:
        send(running, signal.SIGSTOP)
        stopped.update(process.pid for process in running)


def thaw(root: int) -> None:
    send(reversed(descendants([root])), signal.SIGCONT)
