"""A shepherd's work on one attempt, from its claim to its recorded result."""

import contextlib
import json
import os
import socket
import time

from raccoon.shepherd import claim, records
from raccoon.shepherd.supervisor import Supervisor
from raccoon.system.files import private, write_durably

_RETRY_SECONDS = 1
# Beside a longer job, a fork costs nothing.
_SHORT_JOB_SECONDS = 5
# A larger one leaves the shepherd larger, and a job's peak memory starts from that of its shepherd.
_SMALL_SPEC_BYTES = 128 * 1024


def see_out(request: records.Request) -> bool:
    """Returns whether this process is fit to take another attempt."""
    folder, began = request.folder, time.monotonic()
    # Everything stays open until the result is on disk: the daemon takes a closed socket and a free lock for the end.
    with socket.socket(fileno=request.control) as control, open(request.spec, "rb", buffering=0) as locked:
        if os.path.exists(f"{folder}/{records.CLAIMED}"):
            _record(folder, claim.sweep(folder))
            return False
        locked.seek(0)
        spec = records.Spec(**json.load(locked))
        is_plain = spec.stdout is not None and locked.tell() < _SMALL_SPEC_BYTES
        _write_users_files(folder, spec)
        with contextlib.closing(Supervisor(folder, spec, control, claim.claim(folder, spec.tag))) as supervisor:
            _record(folder, supervisor.run())
    return is_plain and time.monotonic() - began < _SHORT_JOB_SECONDS


def _write_users_files(folder: str, spec: records.Spec) -> None:
    for name, text in spec.files.items():
        with contextlib.suppress(FileNotFoundError):
            os.unlink(f"{folder}/{name}")
        with open(f"{folder}/{name}", "wb", opener=private) as file:
            file.write(text.encode("utf-8", "surrogateescape"))
            os.fchmod(file.fileno(), 0o500)
            os.fchown(file.fileno(), spec.uid, -1)


def _record(folder: str, result: records.Exit) -> None:
    """On a full disk, keep the result until there is room for it."""
    while os.path.isdir(folder):
        try:
            write_durably(f"{folder}/{records.EXIT}", records.encode(result))
        except OSError:
            time.sleep(_RETRY_SECONDS)
        else:
            return
