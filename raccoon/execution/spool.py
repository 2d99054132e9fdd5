"""A node daemon's spool: a directory for each lease, from which its fate can be told after any crash.

| It has      | The attempt is | So the node daemon                                                  |
| a held lock | alive          | connects to its shepherd, and sends the present orders              |
| `exit`      | finished       | reports the result                                                  |
| `claimed`   | lost           | starts a shepherd, which kills what is left and records the loss    |
| none        | not started    | starts a shepherd, which may claim it and run the program           |

Its `lease` file has the lease and the latest orders. Anyone may pass through the directories, to reach their own job's
socket. Each file is its owner's alone.
"""

import contextlib
import fcntl
import json
import os
import re
import shutil
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple, TypeVar

from raccoon.execution import format1
from raccoon.execution.records import LeaseRecord
from raccoon.model.errors import Fault, RaccoonError
from raccoon.model.states import ACTIVE
from raccoon.protocol import node_socket, records
from raccoon.protocol.leases import Result
from raccoon.system import processes
from raccoon.system.files import private, replace_file, sync_folder, write_durably
from raccoon.system.processes import Key

T = TypeVar("T")

FORMAT = 2
PASS_THROUGH = 0o711
_FORMAT_FILE = "format"
_ENTRY_NAME = re.compile(r"[0-9]+(_[0-9]+)?\.[0-9]+")


class DamagedFileError(Exception):
    def __init__(self, path: str) -> None:
        super().__init__(f"the file {path} is damaged")


class Claim(NamedTuple):
    tag: str
    boot_id: str
    processes: list[Key]  # the program's first, and the steps


class Entry:
    """One lease's directory."""

    def __init__(self, directory: str) -> None:
        self.directory = directory
        self.id = os.path.basename(directory)
        self.lease_file = f"{directory}/lease"
        self.lock_file = f"{directory}/spec"  # locked while there is a shepherd, and naming it; format 1's name
        self.claim_file = f"{directory}/claimed"  # once it exists, the program is never started again
        self.exit_file = f"{directory}/exit"
        self.control_socket = f"{directory}/control"  # the node daemon's way to the shepherd
        self.step_socket = f"{directory}/{node_socket.STEPS}"  # the user's

    def create(self) -> None:
        os.makedirs(self.directory, exist_ok=True)
        os.chmod(self.directory, PASS_THROUGH)

    def remove(self) -> None:
        # What a read-only disk keeps is reported again at the next start, and forgotten again.
        shutil.rmtree(self.directory, ignore_errors=True)

    def save(self, record: LeaseRecord) -> None:
        """Write the lease. It is not synced: after a reboot, only the claim and the result matter."""
        replace_file(self.lease_file, _encode(record))

    def load(self) -> LeaseRecord:
        with _reading(self.lease_file), open(self.lease_file, "rb") as file:
            return records.from_line(LeaseRecord, file.read())

    def save_result(self, result: Result) -> None:
        write_durably(self.exit_file, _encode(result))

    def result(self) -> Result | None:
        if not os.path.lexists(self.exit_file):
            return None
        with _reading(self.exit_file), open(self.exit_file, "rb") as file:
            data = json.load(file)
            result = records.from_json(Result, data) if "format" in data else format1.result_from(data)
        if result.ending.outcome in ACTIVE:
            raise DamagedFileError(self.exit_file)
        return result

    @contextlib.contextmanager
    def lock(self) -> Iterator[BinaryIO | None]:
        """Open the lock file and hold its lock, or give None if a shepherd has it."""
        with open(self.lock_file, "a+b", opener=private) as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                held = None
            else:
                held = file
            yield held

    def shepherd(self) -> processes.Process | None:
        """Find the living process that has signed the lock file."""
        with contextlib.suppress(OSError, ValueError, IndexError), open(self.lock_file, "rb") as file:
            if (signer := processes.from_stat(file.read())) and processes.is_alive(signer.key):
                return signer
        return None

    def is_claimed(self) -> bool:
        return os.path.lexists(self.claim_file)

    def claim(self, tag: str) -> int:
        """Create the claim, which only one caller ever can. Returns it open, once it would survive a power cut."""
        descriptor = private(self.claim_file, os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND)
        try:
            os.write(descriptor, f"{tag} {processes.boot_id()} \n".encode())
            os.fsync(descriptor)
            sync_folder(self.directory)
            sync_folder(os.path.dirname(self.directory))
        except OSError:
            # Nothing has run, so the next shepherd may try again.
            os.close(descriptor)
            os.unlink(self.claim_file)
            raise
        return descriptor

    def read_claim(self) -> Claim:
        with _reading(self.claim_file), open(self.claim_file, "rb") as file:
            header, *lines = file.read().split(b"\n")
            tag, boot_id, first_process = header.split(b" ", 2)
            if not re.fullmatch(rb"[0-9a-f]+", tag):
                raise ValueError
            # The last line is empty, or was cut short.
            keys = [(int(pid), int(start)) for pid, start in map(bytes.split, lines[:-1])]
            return Claim(tag.decode(), boot_id.decode(), format1.claimed_processes(first_process) + keys)


def add_to_claim(claim: int, key: Key) -> None:
    """Note a process of the job, so that it is found if the shepherd dies."""
    os.write(claim, b"%d %d\n" % key)


def _encode(record: tuple[Any, ...]) -> bytes:
    return json.dumps({"format": FORMAT, **records.to_json(record)}).encode()


@contextlib.contextmanager
def _reading(path: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, TypeError, LookupError):
        raise DamagedFileError(path) from None


class Spool:
    def __init__(self, directory: str) -> None:
        """Make the spool if there is none. Refuses one that is damaged, newer, or not Raccoon's."""
        self.directory = directory
        self._marker = f"{directory}/{_FORMAT_FILE}"
        os.makedirs(directory, exist_ok=True)
        if not os.path.exists(self._marker):
            if any(
                not name.startswith(_FORMAT_FILE) and not _ENTRY_NAME.fullmatch(name) for name in os.listdir(directory)
            ):
                raise RaccoonError(
                    f"{directory} holds files that are not Raccoon's; give the instance a folder of its own"
                )
            os.chmod(directory, PASS_THROUGH)
            self.mark_current()
        self.format = self._read_format()

    def _read_format(self) -> int:
        with open(self._marker, encoding="ascii", errors="replace") as file:
            text = file.read(20).strip()
        if not text.isdecimal() or int(text) == 0:
            raise RaccoonError(
                f"{self._marker} is damaged: it should hold the number of the spool's format. "
                "Remove that one file, which loses no job, and start again",
                Fault.STORAGE,
            )
        if int(text) > FORMAT:
            raise RaccoonError(
                f"the spool {self.directory} has format {text}, from a newer Raccoon; this one reads up to format "
                f"{FORMAT}. Upgrade Raccoon",
                Fault.STORAGE,
            )
        return int(text)

    def mark_current(self) -> None:
        write_durably(self._marker, b"%d\n" % FORMAT)
        self.format = FORMAT

    def entry(self, lease_id: str) -> Entry:
        if not _ENTRY_NAME.fullmatch(lease_id):
            raise ValueError(f"{lease_id!r:.40} cannot name a lease")
        return Entry(f"{self.directory}/{lease_id}")

    def entries(self) -> list[Entry]:
        return [self.entry(name) for name in sorted(os.listdir(self.directory)) if _ENTRY_NAME.fullmatch(name)]
