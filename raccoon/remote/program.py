"""Starting a step's program, on pipes or a terminal of its own."""

import errno
import os
import termios
from collections.abc import Collection
from typing import NamedTuple, NoReturn

from raccoon.execution import child
from raccoon.model.text import printable
from raccoon.protocol.frames import Kind, Launch

# As a shell has them.
_CANNOT_RUN, _NOT_FOUND = 126, 127


class RunningProgram(NamedTuple):
    pid: int
    stdin: int
    outputs: dict[int, Kind]


def start(launch: Launch, cores: Collection[int]) -> RunningProgram:
    if launch.terminal is not None:
        ours, theirs = os.openpty()
        termios.tcsetattr(theirs, termios.TCSANOW, launch.terminal[0])
        termios.tcsetwinsize(theirs, launch.terminal[1])
        stdin, streams, outputs = os.dup(ours), [theirs] * 3, {ours: Kind.STDOUT}
    else:
        (its_input, stdin), (output, its_output) = os.pipe(), os.pipe()
        errors, its_errors = (output, its_output) if launch.merged else os.pipe()
        streams, outputs = [its_input, its_output, its_errors], {errors: Kind.STDERR, output: Kind.STDOUT}
    # The child closes it once it has a process group that can be signalled.
    has_session, making_session = os.pipe()
    pid = os.fork()
    if pid == 0:
        _become(launch, streams, cores, making_session)
    for descriptor in {*streams, making_session}:
        os.close(descriptor)
    os.read(has_session, 1)
    os.close(has_session)
    return RunningProgram(pid, stdin, outputs)


def _become(launch: Launch, streams: list[int], cores: Collection[int], making_session: int) -> NoReturn:
    status = _CANNOT_RUN
    try:
        child.start_session(streams, is_terminal=launch.terminal is not None)
        # What follows can block on a file system or a FIFO, and must not keep the step from listening.
        os.close(making_session)
        child.execute(launch.program, cores, announce=lambda stage, action: None)
    except child.StartError as error:
        if error.was_executing and error.errno == errno.ENOENT:
            status = _NOT_FOUND
        os.write(2, f"bpsh: {launch.node or 'master'}: {printable(str(error))}\n".encode())
    finally:
        os._exit(status)
