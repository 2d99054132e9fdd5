"""The ways in which a job reaches its nodes without naming bpsh. Internal.

python -m raccoon.cli.job_agent rsh [-x] HOST WORD...    what mpirun calls in place of ssh
python -m raccoon.cli.job_agent on-node WORKDIR WORD...  the program of an `--on-node` job
"""

import os
import sys
import termios
import tty
from typing import NoReturn

from raccoon.cli import node_lists
from raccoon.cli.command import run
from raccoon.cli.raw_terminal import raw_terminal
from raccoon.cli.remote_command import exit_as, launch_here, run_on
from raccoon.client.caller import exact
from raccoon.model.errors import RaccoonError
from raccoon.model.lease import Allocation
from raccoon.remote.output import Layout


def _rsh(job: Allocation, words: list[str]) -> int:
    host, *command = words[1:] if words[0] == "-x" else words
    # Open MPI cuts a name to its first label.
    name = next((place.name for place in job.places if place.name.split(".")[0] == host), host)
    exact_match = [place for place in job.places if place.name == host]
    launch = launch_here(["/bin/sh", "-c", " ".join(command)])._replace(private_temporary_files=True)
    # mpirun exits without waiting for this, so the job may be over by the time that this ends.
    return run_on(job, exact_match or node_lists.select(name, job)[:1], launch, Layout(), keeps_open=False)


def _on_node(job: Allocation, words: list[str]) -> int:
    launch = launch_here(words[1:])._replace(workdir=exact(words[0]))
    if not os.isatty(0):
        return run_on(job, job.places[:1], launch, Layout())
    # An interactive job gets a terminal on its node.
    with raw_terminal() as modes:
        keys = [key if isinstance(key, int) else ord(key) for key in modes[tty.CC]]
        terminal = [*modes[: tty.CC], keys], termios.tcgetwinsize(0)
        return run_on(job, job.places[:1], launch._replace(terminal=terminal), Layout())


def _execute() -> NoReturn:
    role, *words = sys.argv[1:]
    job = node_lists.own_allocation()
    if job is None or len(words) < 2:
        raise RaccoonError("this runs a command on a job's node, and needs the job's RACCOON_NODEFILE")
    exit_as((_rsh if role == "rsh" else _on_node)(job, words))


if __name__ == "__main__":
    sys.argv[0] = "bpsh"
    run(_execute)
