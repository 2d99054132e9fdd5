"""The claim that makes a start happen at most once, and ending what a dead shepherd left behind.

A claim holds the job's tag and the boot id, and then the /proc `stat` line of the job's first process.
"""

import os
import signal
import time

from raccoon.shepherd.records import CLAIMED, TAG_VARIABLE, Exit
from raccoon.system import processes
from raccoon.system.files import private, sync_folder

_SWEEP_PAUSE_SECONDS = 0.02


def claim(folder: str, tag: str) -> int:
    """Returns the open claim, once it would survive a power cut."""
    path = f"{folder}/{CLAIMED}"
    descriptor = private(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL)
    try:
        os.write(descriptor, f"{tag} {processes.boot_id()} ".encode())
        os.fsync(descriptor)
        sync_folder(folder)
        sync_folder(os.path.dirname(folder))
    except OSError:
        # Nothing has run, so the next shepherd may try again.
        os.close(descriptor)
        os.unlink(path)
        raise
    return descriptor


def sign(descriptor: int) -> None:
    """Called by the job's first process while it still holds the lock, so that a sweep cannot miss it."""
    os.write(descriptor, os.read(os.open("/proc/self/stat", os.O_RDONLY), 2048))


def sweep(folder: str) -> Exit:
    """Kill the processes of a claimed attempt whose shepherd is gone."""
    with open(f"{folder}/{CLAIMED}", "rb") as file:
        words = file.read().split(maxsplit=2)
    if len(words) >= 2 and words[1].decode() != processes.boot_id():
        return Exit("lost", "the master was restarted while the job ran", time.time())
    if words:
        first = processes.from_stat(words[2]) if len(words) == 3 else None
        _kill_orphans(words[0].decode(), first.key if first else (0, 0))
    return Exit("lost", "its shepherd died, so its result is unknown; its processes were ended", time.time())


def _kill_orphans(tag: str, first: tuple[int, int]) -> None:
    known = {first}
    while orphans := _find_orphans(tag, known, first[1]):
        new = {process.key for process in orphans} - known
        known |= new
        # Killing a parent would hide its untagged children, so the tree is frozen until it is all known.
        processes.send(orphans, signal.SIGSTOP if new else signal.SIGKILL)
        time.sleep(_SWEEP_PAUSE_SECONDS)


def _find_orphans(tag: str, known: set[tuple[int, int]], since_ticks: int) -> list[processes.Process]:
    younger = [process for process in processes.everyone() if process.start_ticks >= since_ticks]
    marked = {
        process.pid for process in younger if process.key in known or processes.has_variable(process, TAG_VARIABLE, tag)
    }
    marked |= {process.pid for process in younger if process.session in marked}
    marked |= {process.pid for process in processes.descendants(marked, younger)}
    return [process for process in younger if process.pid in marked and process.state != "Z"]
