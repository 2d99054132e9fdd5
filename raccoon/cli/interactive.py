"""`cmsubmit -I`: wait for the job, take its terminal from its shepherd, and relay until it ends."""

import contextlib
import os
import select
import signal
import socket
import termios
import time
import tty
from collections.abc import Iterator
from typing import Any

from raccoon.cli.command import say
from raccoon.cli.raw_terminal import raw_terminal
from raccoon.cli.waiting import exit_status
from raccoon.client import listing, remote
from raccoon.client.connection import Connection
from raccoon.protocol.frames import read_chunk, write_all
from raccoon.shepherd.records import TERMINAL
from raccoon.system import sockets

_ATTACH_PAUSE_SECONDS = 0.02
_LINE_BYTES = 4000  # a terminal drops what passes 4,095 bytes in a line
_END_OF_INPUT = b"\x04"


def attach(connection: Connection, job_id: str, quiet: bool) -> int:
    if connection.master:
        remote.attach(connection.master, connection.instance, job_id, quiet)
    for number in (signal.SIGHUP, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    shepherd = None
    try:
        if not quiet and connection.call("wait", [job_id], 1, 1, "start"):
            say(f"job {job_id} is waiting for its nodes; Ctrl-C cancels it")
        listing.wait_for(connection, [job_id], until="start")
        if shepherd := _reach_shepherd(connection, job_id):
            with shepherd:
                _use_terminal(shepherd)
    except KeyboardInterrupt:
        # Once attached, closing the socket is the hang-up that ends the job.
        if shepherd is None:
            connection.call("cancel", [job_id])
        raise
    listing.wait_for(connection, [job_id])
    job = _look_up(connection, job_id)
    if job["state"] != "completed" and (job["state"] != "failed" or job["exit_code"] is None):
        say(f"job {job_id} {job['state']}: {job['reason']}")
    return exit_status([job])


def _look_up(connection: Connection, job_id: str) -> dict[str, Any]:
    return next(listing.each_job(connection, {"ids": [job_id], "detail": True}))


def _reach_shepherd(connection: Connection, job_id: str) -> socket.socket | None:
    """None if the job ended without getting that far."""
    while (job := _look_up(connection, job_id))["state"] in ("queued", "starting"):
        with contextlib.suppress(FileNotFoundError, ConnectionRefusedError, PermissionError):
            return sockets.connect(connection.instance.spool / f"{job_id}.{job['attempt']}" / TERMINAL)
        time.sleep(_ATTACH_PAUSE_SECONDS)
    return None


def _use_terminal(shepherd: socket.socket) -> None:
    _, descriptors, _, _ = socket.recv_fds(shepherd, 1, 1)
    for master in descriptors:
        with _mirroring(master):
            shepherd.sendall(b"!")
            hung_up = _relay(master)
        if hung_up:
            raise KeyboardInterrupt
        # Closing either sooner would be a hang-up, and the program may only have closed its streams.
        with contextlib.suppress(ConnectionResetError):
            shepherd.recv(1)
        os.close(master)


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
