"""Joining a user's terminal to an interactive job's.

`cmsubmit -I` starts this module as a step on the job's batch host, where it fetches the job's terminal from the
shepherd and relays until the job closes it:

    python -m raccoon.remote.terminal HOME master|node LEASE
"""

import contextlib
import os
import select
import signal
import socket
import sys
import termios
import tty
from collections.abc import Iterator
from typing import Any

from raccoon.protocol import node_socket
from raccoon.protocol.frames import read_chunk, write_all
from raccoon.system import sockets

_LINE_BYTES = 4000  # a terminal drops what passes 4,095 bytes in a line
_END_OF_INPUT = b"\x04"


@contextlib.contextmanager
def raw_terminal() -> Iterator[list[Any]]:
    """Let every key through standard input. Yields the modes that it had, for the job's terminal to take."""
    modes = termios.tcgetattr(0)
    tty.setraw(0, termios.TCSADRAIN)
    try:
        yield modes
    finally:
        with contextlib.suppress(termios.error):
            termios.tcsetattr(0, termios.TCSADRAIN, modes)


def _attach(home: str, host: str, lease_id: str) -> None:
    with sockets.connect(
        f"{node_socket.spool(home, local=host == 'master')}/{lease_id}/{node_socket.STEPS}"
    ) as shepherd:
        shepherd.sendall(node_socket.encode({"op": "terminal"}))
        _, descriptors, _, _ = socket.recv_fds(shepherd, 4096, 1)
        for master in descriptors:
            with _mirroring(master):
                shepherd.sendall(b"!")
                hung_up = _relay(master)
            # Closing either sooner would be a hang-up, and the program may only have closed its streams.
            if not hung_up:
                with contextlib.suppress(ConnectionResetError):
                    shepherd.recv(1)


@contextlib.contextmanager
def _mirroring(master: int) -> Iterator[None]:
    """Give the job's terminal this one's modes and size, and let every key through to it."""
    if not os.isatty(0):
        modes = termios.tcgetattr(master)
        modes[tty.IFLAG] &= ~(termios.ICRNL | termios.IXON)
        modes[tty.LFLAG] &= ~(termios.ECHO | termios.ISIG | termios.IEXTEN)
        modes[tty.CC][termios.VERASE] = modes[tty.CC][termios.VKILL] = b"\0"
        modes[tty.OFLAG] &= ~termios.ONLCR
        termios.tcsetattr(master, termios.TCSANOW, modes)
        yield
        return

    def copy_size(*_: object) -> None:
        with contextlib.suppress(termios.error):
            termios.tcsetwinsize(master, termios.tcgetwinsize(0))

    with raw_terminal() as modes:
        termios.tcsetattr(master, termios.TCSANOW, modes)
        signal.signal(signal.SIGWINCH, copy_size)
        copy_size()
        try:
            yield
        finally:
            signal.signal(signal.SIGWINCH, signal.SIG_DFL)


def _relay(master: int) -> bool:
    """Until the job closes its terminal. Returns whether the user's own terminal went away first."""
    os.set_blocking(master, False)
    from_terminal, input_open, typed = os.isatty(0), True, b""
    while True:
        sources = [master, 0] if input_open and not typed else [master]
        # A shell that is still starting discards an end of input, so it is offered again while the job is quiet.
        readable, writable, _ = select.select(sources, [master] if typed else [], [], None if input_open else 0.2)
        if master in readable:
            if not (output := read_chunk(master)):
                return False
            write_all(1, output)
        if writable:
            with contextlib.suppress(OSError):
                typed = typed[os.write(master, typed) :]
        if 0 in readable and not (typed := read_chunk(0, _LINE_BYTES)):
            if from_terminal:
                return True
            input_open = False
        elif 0 in readable and not from_terminal and not typed.endswith(b"\n"):
            typed += _END_OF_INPUT  # within a line, it hands over what there is
        if not (input_open or readable or typed):
            typed = _END_OF_INPUT


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    # A job that has just been ended has no socket, and cmsubmit says why.
    with contextlib.suppress(OSError):
        _attach(*sys.argv[1:])
