"""The spool: a folder for each attempt at a job, from which its fate can be told after any crash.

Anyone may pass through the folders, to reach the files made for their job; each file is its owner's alone.
"""

import array
import contextlib
import fcntl
import json
import os
import re
import shutil
import socket
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from raccoon.model.errors import Fault, RaccoonError
from raccoon.model.job import Job
from raccoon.shepherd import claim, records
from raccoon.system import sockets
from raccoon.system.files import private, write_durably

_FORMAT_FILE = "format"
_PASS_THROUGH = 0o711
_FS_IOC_GETFLAGS, _FS_IOC_SETFLAGS, _FS_TOPDIR_FL = 0x80086601, 0x40086602, 0x20000  # from linux/fs.h


class Attempt:
    def __init__(self, folder: str) -> None:
        self.folder = folder

    def path(self, name: str) -> str:
        return f"{self.folder}/{name}"

    def result(self) -> records.Exit | None:
        try:
            with open(self.path(records.EXIT), "rb") as file:
                return records.Exit(**json.load(file))
        except FileNotFoundError:
            return None

    def exists(self) -> bool:
        return os.path.isdir(self.folder)

    def has_result(self) -> bool:
        return os.path.exists(self.path(records.EXIT))

    def is_claimed(self) -> bool:
        return os.path.exists(self.path(records.CLAIMED))

    def mark_claimed(self, tag: str) -> None:
        os.close(claim.claim(self.folder, tag))

    @contextlib.contextmanager
    def lock(self) -> Iterator[BinaryIO | None]:
        """The spec file with its lock held, or None if a shepherd has it."""
        os.makedirs(self.folder, exist_ok=True)
        os.chmod(self.folder, _PASS_THROUGH)
        with open(self.path(records.SPEC), "a+b", opener=private) as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                held = None
            else:
                held = file
            yield held

    def listen(self) -> socket.socket:
        return sockets.listen(self.path(records.CONTROL), 0o600)

    def connect(self) -> socket.socket:
        return sockets.connect(self.path(records.CONTROL), timeout_seconds=0)

    def remove(self) -> None:
        # What a read-only disk keeps is removed at the next start.
        shutil.rmtree(self.folder, ignore_errors=True)


def write_spec(lock: BinaryIO, spec: records.Spec) -> None:
    """Not synced: until the claim exists, it is written afresh for every shepherd."""
    # Only if need be: ext4 writes a truncated file out when it is closed, and most specs never need to reach the disk.
    if lock.tell():
        lock.truncate(0)
    lock.write(records.encode(spec))
    lock.flush()


def _is_attempt(entry: Path) -> bool:
    return re.fullmatch(r"[0-9]+(_[0-9]+)?\.[0-9]+", entry.name) is not None and entry.is_dir()


def _spread_subfolders(folder: Path) -> None:
    """As `chattr +T`. Without a journal, ext4 steps over every inode freed nearby in the last minute to find one."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    flags = array.array("L", [0])
    # It is only a hint, and other file systems refuse it.
    with contextlib.suppress(OSError):
        fcntl.ioctl(descriptor, _FS_IOC_GETFLAGS, flags)
        flags[0] |= _FS_TOPDIR_FL
        fcntl.ioctl(descriptor, _FS_IOC_SETFLAGS, flags)
    os.close(descriptor)


class Spool:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        folder.mkdir(exist_ok=True)
        marker = folder / _FORMAT_FILE
        if not marker.exists():
            if any(not entry.name.startswith(_FORMAT_FILE) and not _is_attempt(entry) for entry in folder.iterdir()):
                raise RaccoonError(
                    f"{folder} holds files that are not Raccoon's; give the instance a folder of its own"
                )
            write_durably(str(marker), b"%d\n" % records.SPOOL_FORMAT)
        folder.chmod(_PASS_THROUGH)
        _spread_subfolders(folder)
        found = marker.read_text("ascii", "replace").strip()
        if found != str(records.SPOOL_FORMAT):
            raise RaccoonError(
                f"the spool {folder} has format {found}, from a newer Raccoon; this one reads format "
                f"{records.SPOOL_FORMAT}. Upgrade Raccoon",
                Fault.STORAGE,
            )

    def attempt(self, job: Job) -> Attempt:
        return Attempt(f"{self._folder}/{job.id}.{job.attempt}")

    def remove_all_but(self, jobs: Iterable[Job]) -> None:
        """Clear the folders that a crash left behind after their jobs were finished."""
        wanted = {self.attempt(job).folder for job in jobs}
        for entry in self._folder.iterdir():
            if _is_attempt(entry) and str(entry) not in wanted:
                attempt = Attempt(str(entry))
                with contextlib.suppress(OSError), attempt.lock() as held:
                    if held is not None:
                        attempt.remove()
