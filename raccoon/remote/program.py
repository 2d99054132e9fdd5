"""Starting a step's program, with the streams, folder and environment that bpsh asked for."""

import contextlib
import fcntl
import os
import signal
import termios
from collections.abc import Collection
from typing import NamedTuple, NoReturn

from raccoon.model.text import printable, to_bytes
from raccoon.protocol.frames import Kind, Launch
from raccoon.shepherd.child import execute

# As a shell has them.
_CANNOT_RUN, _NOT_FOUND = 126, 127


class Program(NamedTuple):
    pid: int
    stdin: int
    outputs: dict[int, Kind]


def start(launch: Launch, cores: Collection[int]) -> Program:
    if launch.terminal is not None:
        ours, theirs = os.openpty()
        termios.tcsetattr(theirs, termios.TCSANOW, launch.terminal[0])
        termios.tcsetwinsize(theirs, launch.terminal[1])
        stdin, streams, outputs = os.dup(ours), [theirs] * 3, {ours: Kind.STDOUT}
    else:
        (its_input, stdin), (output, its_output) = os.pipe(), os.pipe()
        errors, its_errors = (output, its_output) if launch.merged else os.pipe()
        streams, outputs = [its_input, its_output, its_errors], {errors: Kind.STDERR, output: Kind.STDOUT}
    # Closed by exec. Until then there is no process group to signal.
    executed, executing = os.pipe()
    pid = os.fork()
    if pid == 0:
        _become(launch, streams, cores, executing)
    for descriptor in {*streams, executing}:
        os.close(descriptor)
    os.read(executed, 1)
    os.close(executed)
    return Program(pid, stdin, outputs)


def _become(launch: Launch, streams: list[int], cores: Collection[int], executing: int) -> NoReturn:
    action, status = "start", _CANNOT_RUN
    try:
        os.setsid()
        for standard, stream in enumerate(streams):
            os.dup2(stream, standard)
        if launch.terminal is not None:
            fcntl.ioctl(0, termios.TIOCSCTTY, 0)
        for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
            signal.signal(number, signal.SIG_DFL)
        # What follows can block on a file system or a FIFO, and must not keep the step from listening.
        os.close(executing)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        if cores:
            with contextlib.suppress(OSError):
                os.sched_setaffinity(0, cores)
        os.umask(launch.umask)
        action = f"enter the working directory {launch.workdir}"
        os.chdir(_native(launch.workdir))
        for standard, path in enumerate(launch.files):
            if path is not None:
                action = f"open {path}"
                flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND if standard else os.O_RDONLY
                os.dup2(os.open(_native(path), flags, 0o666), standard)
        action, status = f"run {launch.argv[0]}", _NOT_FOUND
        environment = {_native(name): _native(value) for name, value in launch.environment.items()}
        execute([_native(word) for word in launch.argv], environment)
    except (OSError, ValueError) as error:
        status = status if isinstance(error, FileNotFoundError) else _CANNOT_RUN
        cause = error.strerror if isinstance(error, OSError) else error
        os.write(2, f"bpsh: {launch.node or 'master'}: cannot {printable(action)}: {cause}\n".encode())
    finally:
        os._exit(status)


def _native(text: str) -> str:
    """The same bytes, whatever this login's locale."""
    return os.fsdecode(to_bytes(text))
