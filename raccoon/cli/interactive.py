"""`cmsubmit -I`: wait for the job, and join this terminal to the job's through a step on its batch host."""

import contextlib
import os
import signal
import termios
import time
import tty
from typing import Any

from raccoon.cli import node_lists
from raccoon.cli.command import say
from raccoon.cli.waiting import exit_status
from raccoon.client import listing
from raccoon.client.connection import Connection
from raccoon.model.allocation import Allocation, Place
from raccoon.model.node import MASTER_NUMBER
from raccoon.model.program import Program
from raccoon.protocol.frames import Launch
from raccoon.remote.fanout import Fanout
from raccoon.remote.output import Layout
from raccoon.remote.terminal import raw_terminal

_POLL_SECONDS = 0.02


def attach(connection: Connection, job_id: str, quiet: bool) -> int:
    """Use the job's terminal until the job ends. Returns the command's exit status."""
    for number in (signal.SIGHUP, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    try:
        if not quiet and connection.call("wait", [job_id], 1, 1, "start"):
            say(f"job {job_id} is waiting for its nodes; Ctrl-C cancels it")
        terminal = _await_terminal(connection, job_id)
    except KeyboardInterrupt:
        connection.call("cancel", [job_id])
        raise
    # From here on, losing the step is the hang-up that ends the job.
    failure = terminal and _relay(connection, node_lists.decode(terminal["allocation"]), terminal["lease"])
    if failure and _look_up(connection, job_id)["state"] == "starting":
        say(f"cannot reach the job's terminal: {failure}")
        connection.call("cancel", [job_id])
    listing.wait_for(connection, [job_id])
    job = _look_up(connection, job_id)
    if job["state"] != "completed" and (job["state"] != "failed" or job["exit_code"] is None):
        say(f"job {job_id} {job['state']}: {job['reason']}")
    return exit_status([job])


def _look_up(connection: Connection, job_id: str) -> dict[str, Any]:
    return next(listing.each_job(connection, {"ids": [job_id], "detail": True}))


def _await_terminal(connection: Connection, job_id: str) -> dict[str, Any] | None:
    """Wait until the job's shepherd offers its terminal. None if the job ended without getting that far."""
    while True:
        listing.wait_for(connection, [job_id], until="start")
        if terminal := connection.call("terminal", job_id):
            return dict(terminal)
        if not connection.call("wait", [job_id], -1, 0):
            return None
        time.sleep(_POLL_SECONDS)


def _relay(connection: Connection, allocation: Allocation, lease_id: str) -> str:
    """Run the step that holds the job's terminal. Returns why it could not be run, if it could not."""
    daemon = "node" if allocation.places else "master"
    argv = [allocation.python, "-I", "-m", "raccoon.remote.terminal", allocation.home, daemon, lease_id]
    launch = Launch(Program(argv, {"RACCOON_HOME": allocation.home}, "/", 0o077, {}, pinned=False), merged=True)
    if allocation.places:
        place = allocation.places[0]
        launch = launch._replace(lease=allocation.lease, node=place.name)
    else:
        place = Place(connection.master, MASTER_NUMBER, "ssh") if connection.master else node_lists.MASTER
    with contextlib.ExitStack() as stack:
        if os.isatty(0):
            modes = stack.enter_context(raw_terminal())
            keys = [key if isinstance(key, int) else ord(key) for key in modes[tty.CC]]
            launch = launch._replace(terminal=([*modes[: tty.CC], keys], termios.tcgetwinsize(0)))
        fanout = Fanout(allocation, [(place, launch)], Layout())
        fanout.run(reads_input=True, on_end=lambda _: None, keeps_open=False)
    (remote,) = fanout.remotes
    return remote.fault or (f"its relay on {place.name} ended with status {remote.status}" if remote.status else "")
