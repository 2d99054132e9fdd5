"""Turning a fork of the shepherd into the user's program.

The order matters: nothing is entered, opened or executed until the user's identity has replaced the daemon's.
"""

import contextlib
import errno
import fcntl
import os
import pwd
import signal
import termios
import warnings  # noqa: F401 - os.execvpe imports it, when the user may no longer be able to read it
from typing import NoReturn

from raccoon.shepherd import claim
from raccoon.shepherd.records import Spec

_IGNORED_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ)
# A shepherd holds about ten. Before Linux 5.9, and in conda's Python, a range is closed one number at a time.
_HIGHEST_DESCRIPTOR = 64


class _StartError(Exception):
    pass


class _TryingTo:
    """A class, since a generator touches more pages, and every page that this fork touches is copied."""

    def __init__(self, action: str) -> None:
        self._action = action

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, OSError):
            raise _StartError(f"cannot {self._action}: {error.strerror}") from None


def prepare() -> None:
    """Done once by the launcher, so that no job has to."""
    # A job would inherit whatever the daemon was started ignoring or blocking.
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP, *_IGNORED_BY_PYTHON}:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    if os.geteuid() == 0:
        os.getgrouplist("root", 0)  # loads the user database's modules


def become(spec: Spec, claim_descriptor: int, error_pipe: int, terminal: int | None) -> NoReturn:
    """Execute the program, or write why not to `error_pipe`, which closes on a successful exec."""
    try:
        with _TryingTo("record the start"):
            claim.sign(claim_descriptor)
        _leave_shepherd(error_pipe, terminal)
        with _TryingTo(f"become user {spec.user}"):
            _assume_identity(spec)
        os.umask(spec.umask)
        with _TryingTo(f"enter the working directory {spec.workdir}"):
            os.chdir(spec.workdir)
        if spec.stdout is not None and spec.stderr is not None:
            _redirect(spec.stdout, spec.stderr, spec.append)
        if spec.stdin:
            with _TryingTo(f"read the input file {spec.stdin}"):
                os.dup2(os.open(spec.stdin, os.O_RDONLY | os.O_NOCTTY), 0)
        argv = _prefer_original(spec.argv, *spec.original) if spec.original else spec.argv
        for number in _IGNORED_BY_PYTHON:
            signal.signal(number, signal.SIG_DFL)
        with _TryingTo(f"run {argv[0]}"):
            execute(argv, spec.environment)
    except BaseException as error:
        message = (str(error) or repr(error)).encode("utf-8", "surrogateescape")
        os.write(error_pipe, message)
        os.write(2, b"raccoon: " + message + b"\n")
    finally:
        os._exit(127)


def _leave_shepherd(error_pipe: int, terminal: int | None) -> None:
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    os.setsid()
    stream = os.open(os.devnull, os.O_RDWR) if terminal is None else terminal
    for standard in range(3):
        os.dup2(stream, standard)
    if terminal is not None:
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)
    os.closerange(3, error_pipe)
    os.closerange(error_pipe + 1, _HIGHEST_DESCRIPTOR)


def _assume_identity(spec: Spec) -> None:
    if os.geteuid() == 0:
        try:
            account = pwd.getpwuid(spec.uid)
        except KeyError:
            raise _StartError(f"user {spec.user} no longer exists") from None
        groups = os.getgrouplist(account.pw_name, account.pw_gid)
        if spec.gid not in groups and spec.uid != 0:
            raise _StartError(f"user {spec.user} no longer belongs to group {spec.gid}")
        os.setgroups(groups)
        os.setresgid(spec.gid, spec.gid, spec.gid)
        os.setresuid(spec.uid, spec.uid, spec.uid)
    if os.getresuid() != (spec.uid,) * 3:
        raise _StartError(f"cannot become user {spec.user}: the daemon does not run as root")
    if spec.uid != 0:
        with contextlib.suppress(PermissionError):
            os.setuid(0)
            raise _StartError("root's privileges could not be given up")


def _redirect(stdout: str, stderr: str, append: bool) -> None:
    # Appending keeps both streams whole when two names lead to one file.
    flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NOCTTY | (0 if append else os.O_TRUNC)
    for standard, path in ((2, stderr), (1, stdout)):
        with _TryingTo(f"write the output file {path}"):
            os.dup2(os.open(path, flags, 0o666), standard)


def _prefer_original(argv: list[str], original: str, copy: str) -> list[str]:
    """A script finds the files beside it by its own path, so its copy runs only if it has changed or gone."""
    with contextlib.suppress(OSError):
        if os.path.getsize(original) == os.path.getsize(copy):
            with open(original, "rb") as first, open(copy, "rb") as second:
                if first.read() == second.read():
                    return [original if word == copy else word for word in argv]
    return argv


def execute(argv: list[str], environment: dict[str, str]) -> NoReturn:
    """Like a shell, run a file that has no `#!` line with sh."""
    try:
        os.execvpe(argv[0], argv, environment)
    except OSError as error:
        if error.errno != errno.ENOEXEC:
            raise
    os.execve("/bin/sh", ["sh", "-c", 'exec "$0" "$@"', *argv], environment)
