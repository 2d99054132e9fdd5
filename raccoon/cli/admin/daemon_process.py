"""The daemon as a process: finding it, starting it in the background, and asking after its health."""

import contextlib
import fcntl
import os
import re
import signal
import struct
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from typing import Any

from raccoon.client.connection import Connection
from raccoon.instance import Instance
from raccoon.model.errors import Fault, RaccoonError

HEALTH_SECONDS = 5
START_SECONDS = 120
_LOG_ROTATION_BYTES = 16 * 1024 * 1024
_FLOCK = struct.Struct("hhqqi4x")  # type, whence, start, length, pid
_ROUTINE_LINE = re.compile(r"[0-9-]+ [0-9:,]+ INFO ")


def daemon_pid(instance: Instance) -> int | None:
    """Who holds the daemon's lock, by the kernel's word: the pid in the file may by now be another process's."""
    try:
        with instance.lock_file.open("rb") as file:
            answer = fcntl.fcntl(file, fcntl.F_GETLK, _FLOCK.pack(fcntl.F_WRLCK, 0, 0, 0, 0))
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return None
    kind, *_, pid = _FLOCK.unpack(answer)
    return None if kind == fcntl.F_UNLCK else int(pid)


def health(instance: Instance) -> dict[str, Any]:
    """The daemon's report. Unlike other calls, it waits neither for a restart nor for a frozen daemon."""

    def give_up(*_: object) -> None:
        message = f"the daemon in {instance.home} gave no answer in {HEALTH_SECONDS} s; `raccoon down` stops it"
        raise RaccoonError(message, Fault.UNREACHABLE)

    signal.signal(signal.SIGALRM, give_up)
    signal.alarm(HEALTH_SECONDS)
    try:
        with contextlib.closing(Connection(instance, retry_seconds=0)) as connection:
            return connection.health()
    finally:
        signal.alarm(0)


def health_if_running(instance: Instance) -> dict[str, Any] | None:
    try:
        return health(instance)
    except RaccoonError as error:
        if error.code is Fault.UNREACHABLE:
            return None
        raise


@contextlib.contextmanager
def sole_starter(instance: Instance) -> Iterator[None]:
    """Make the instance's folder, and take turns with other commands that would start its daemon."""
    instance.home.mkdir(mode=0o700, parents=True, exist_ok=True)
    if instance.home.stat().st_uid != os.geteuid():
        raise RaccoonError(f"{instance.home} belongs to another user; run this as that user, or set RACCOON_HOME")
    folder = os.open(instance.home, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)
        yield
    finally:
        os.close(folder)


def settle(instance: Instance) -> dict[str, Any] | None:
    """Wait out a daemon that is starting or stopping. Returns its health if it stays."""
    deadline = time.monotonic() + START_SECONDS
    while (pid := daemon_pid(instance)) is not None:
        if report := health_if_running(instance):
            return report
        if time.monotonic() > deadline:
            raise RaccoonError(f"the daemon (pid {pid}) in {instance.home} does not answer; `raccoon down` stops it")
        time.sleep(0.02)
    return None


def start(instance: Instance, variables: Mapping[str, str] | None = None) -> dict[str, Any]:
    """Returns the new daemon's health once it takes jobs."""
    instance.logs.mkdir(mode=0o700, exist_ok=True)
    path = instance.logs / "daemon.log"
    if path.exists() and path.stat().st_size > _LOG_ROTATION_BYTES:
        path.replace(path.with_suffix(".log.1"))
    with path.open("ab") as log:
        offset = log.tell()
        daemon = subprocess.Popen(
            [sys.executable, "-P", "-m", "raccoon.cli", "serve"],
            env={**os.environ, **(variables or {}), "RACCOON_HOME": str(instance.home)},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            cwd="/",
            start_new_session=True,
        )
    deadline = time.monotonic() + START_SECONDS
    while daemon.poll() is None:
        if report := health_if_running(instance):
            return report
        if time.monotonic() > deadline:
            raise RaccoonError(f"the daemon (pid {daemon.pid}) is still starting after {START_SECONDS} s; see {path}")
        time.sleep(0.02)
    with path.open("rb") as written:
        written.seek(offset)
        lines = written.read().decode(errors="replace").splitlines()
    cause = [line.removeprefix("raccoon: ") for line in lines if not _ROUTINE_LINE.match(line)]
    silence = f"it ended with status {daemon.returncode} and wrote nothing to {path}; is that disk full?"
    raise RaccoonError("\n".join(["the daemon did not start:", *(cause or [silence])]))
