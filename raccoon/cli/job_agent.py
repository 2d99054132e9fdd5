"""What mpirun calls in place of ssh, to start its daemons as steps. Running jobs name this module, so it stays here.

python -m raccoon.cli.job_agent rsh [-x] HOST WORD...
"""

import sys
from typing import NoReturn

from raccoon.cli import node_lists
from raccoon.cli.command import run
from raccoon.cli.remote_command import exit_as, launch_here, run_on
from raccoon.model.errors import RaccoonError
from raccoon.remote.output import Layout


def _rsh(words: list[str]) -> NoReturn:
    job = node_lists.own_allocation()
    if job is None or len(words) < 2:
        raise RaccoonError("this runs a command on a job's node, and needs the job's RACCOON_NODEFILE")
    host, *command = words[1:] if words[0] == "-x" else words
    # Open MPI cuts a name to its first label.
    name = next((place.name for place in job.places if place.name.split(".")[0] == host), host)
    places = [place for place in job.places if place.name == host] or node_lists.select(name, job)[:1]
    launch = launch_here(["/bin/sh", "-c", " ".join(command)])._replace(private_temporary_files=True)
    # mpirun exits without waiting for this, so the job may be over by the time that this ends.
    exit_as(run_on(job, places, launch, Layout(), keeps_open=False))


if __name__ == "__main__":
    sys.argv[0] = "bpsh"
    run(lambda: _rsh(sys.argv[2:]))
