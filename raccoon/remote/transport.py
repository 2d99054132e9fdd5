"""Getting a step started on a node: by fork for a local one, and otherwise through ssh.

A job's first ssh to a node becomes the connection that its later ones share. It stays for as long as its input is
open, which a `sleep` holds. So the connection is the job's alone, and closes as soon as the job's processes are told
to end, but not before the steps that still use it have passed on their last output.
"""

import contextlib
import grp
import os
import pwd
import shlex
import signal
import socket
import stat
import zlib
from collections.abc import Sequence
from typing import IO

from raccoon.model.allocation import Allocation, Place
from raccoon.model.errors import RaccoonError
from raccoon.model.node import MASTER_NUMBER
from raccoon.model.program import TAG_VARIABLE
from raccoon.protocol import ssh
from raccoon.system.files import private

_KEEP_SECONDS_IN_JOB = 900
_KEEP_SECONDS_OUTSIDE = 60
# Long, so that a job outlasts any outage that the master would forgive. It lets a bpsh outside a job give up.
_ALIVE_OPTIONS = ("ServerAliveInterval=60", "ServerAliveCountMax=10")


class Channel:
    def __init__(self, place: Place, allocation: Allocation) -> None:
        """Forks, so it is made before any thread is, and with signals blocked, which ssh inherits."""
        self.is_local = place.transport == "local"
        self.is_shared = False
        self._errors: IO[bytes] | None = None
        self.socket, theirs = socket.socketpair()
        with theirs:
            self.pid = _fork_step(allocation.home, theirs) if self.is_local else self._ssh(place, allocation, theirs)

    def _ssh(self, place: Place, allocation: Allocation, theirs: socket.socket) -> int:
        options = ["ControlPath=none"]
        if folder := _private_folder():
            key = allocation.lease[:16] or f"{zlib.crc32(os.fsencode(allocation.home)):x}"
            # A whole host name may be too long for a socket's path.
            path = f"{folder}/{key}-{place.name[:24]}-{zlib.crc32(place.name.encode()):x}"
            self.is_shared = not os.path.exists(path)
            options = ["ControlMaster=auto", "ControlPersist=no", f"ControlPath={path}"]
        # ssh may send the job's tag along, and with it the step's session would be ended as soon as the program is.
        line = ssh.module_line(allocation.python, "raccoon.remote.step", allocation.home, unset=[TAG_VARIABLE])
        self._errors = _unnamed_file()
        # The way from a login host to the master is the user's own, as for the other commands.
        is_master = place.number == MASTER_NUMBER
        argv = ssh.command(place.name, _in_own_group(line), [*options, *_ALIVE_OPTIONS], reads_user_settings=is_master)
        return _spawn(argv, [theirs.fileno(), theirs.fileno(), self._errors.fileno()], signal.valid_signals())

    def abandon(self) -> None:
        """For one whose program has not been heard from, since ssh may be a long time connecting."""
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
            if not self.is_local:
                os.kill(self.pid, signal.SIGKILL)

    def complaint(self) -> str:
        if self._errors is None:
            return "its step was killed"
        return ssh.complaint(os.pread(self._errors.fileno(), 65536, 0))


def keep_open(channels: Sequence[Channel], in_job: bool) -> None:
    if shared := [channel.socket.fileno() for channel in channels if channel.is_shared]:
        for descriptor in shared:
            os.set_inheritable(descriptor, True)
        with contextlib.suppress(RaccoonError), open(os.devnull, "r+b") as nothing:
            seconds = _KEEP_SECONDS_IN_JOB if in_job else _KEEP_SECONDS_OUTSIDE
            _spawn(["sleep", str(seconds)], [nothing.fileno()] * 3, set())


def close_inherited() -> None:
    """What stays behind must not hold open a pipe that bpsh's caller waits on."""
    for descriptor in _descriptors_above(2):
        with contextlib.suppress(OSError):
            os.set_inheritable(descriptor, False)


def _descriptors_above(highest_kept: int) -> list[int]:
    """One of them is the listing's own, which is closed already."""
    return [descriptor for descriptor in map(int, os.listdir("/proc/self/fd")) if descriptor > highest_kept]


def _spawn(argv: list[str], streams: list[int], blocked: set[int] | set[signal.Signals]) -> int:
    program = argv[0]
    for folder in (*os.get_exec_path(), *os.defpath.split(":")):
        if os.path.isabs(folder) and os.access(f"{folder}/{argv[0]}", os.X_OK):
            program = f"{folder}/{argv[0]}"
            break
    actions = [(os.POSIX_SPAWN_DUP2, stream, standard) for standard, stream in enumerate(streams)]
    try:
        return os.posix_spawn(
            program, argv, os.environ, file_actions=actions, setsid=True, setsigmask=blocked - {signal.SIGCHLD}
        )
    except OSError as error:
        raise RaccoonError(f"cannot run {argv[0]}: {error.strerror}") from None


def _fork_step(home: str, theirs: socket.socket) -> int:
    from raccoon.remote.step import Step  # slow to import, and of no use for a node that ssh reaches

    if pid := os.fork():
        return pid
    try:
        os.setsid()
        os.dup2(theirs.fileno(), 3)
        os.set_inheritable(3, False)
        nothing = os.open(os.devnull, os.O_RDWR)
        for standard in range(3):
            os.dup2(nothing, standard)
        # Before Linux 5.9, and in conda's Python, os.closerange would try every number there is.
        for descriptor in _descriptors_above(3):
            with contextlib.suppress(OSError):
                os.close(descriptor)
        Step(home, True, 3, 3).run()
    finally:
        os._exit(1)


def _unnamed_file() -> IO[bytes]:
    """Importing tempfile would add a twentieth to every bpsh."""
    path = f"/tmp/raccoon-ssh-{os.urandom(8).hex()}"
    file = open(path, "x+b", opener=private)  # noqa: SIM115
    os.unlink(path)
    return file


def _private_folder() -> str | None:
    """None if someone else has taken the name, and then connections are not shared."""
    path = f"/tmp/raccoon-ssh-{os.getuid()}"
    with contextlib.suppress(OSError):
        os.mkdir(path, 0o700)
    with contextlib.suppress(OSError):
        found = os.lstat(path)
        if found.st_uid == os.getuid() and found.st_mode == stat.S_IFDIR | 0o700:
            return path
    return None


def _in_own_group(line: str) -> str:
    """A login gets the user's primary group, and the job may run under another."""
    with contextlib.suppress(KeyError):
        if os.getgid() != pwd.getpwuid(os.getuid()).pw_gid:
            return shlex.join(["exec", "sg", grp.getgrgid(os.getgid()).gr_name, line])
    return line
