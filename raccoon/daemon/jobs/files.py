"""The files made for a job: its nodes in each form that a program reads, the MPI agent, and the copy of its script."""

import json
import shlex
import socket
import sys
from typing import NamedTuple

from raccoon.daemon.core import Core
from raccoon.model.allocation import AGENT_FILE, Allocation, Place
from raccoon.model.job import Job, Share
from raccoon.scripts.variables import with_foreign_variables

NODE_FILE = "nodes"
OPEN_MPI_FILE = "hosts.openmpi"
MPICH_FILE = "hosts.mpich"
SCRIPT_FILE = "script"


class JobPaths(NamedTuple):
    """An attempt's tag, and the directory of its files, which are the same on all its hosts."""

    tag: str
    directory: str

    def file(self, name: str) -> str:
        return f"{self.directory}/{name}"


def node_python(core: Core) -> str:
    return core.settings.node_python or sys.executable


def master_name(core: Core) -> str:
    return core.settings.master_name or socket.gethostname()


def allocation(core: Core, tag: str, places: list[Place]) -> Allocation:
    return Allocation(tag, str(core.instance.home), node_python(core), master_name(core), places)


def visible_gpus(core: Core, share: Share) -> str | None:
    """Give CUDA_VISIBLE_DEVICES for a node that has GPUs. A job that was given none of them is shown none."""
    return ",".join(map(str, share.gpus)) if share.gpus or core.inventory.nodes[share.node].gpus else None


def job_files(core: Core, job: Job, tag: str, python: str) -> dict[str, str]:
    """Give the contents of each file but the script, for a host on which Raccoon is installed in this Python."""
    nodes = core.inventory.nodes
    places = [
        Place(share.node, nodes[share.node].number, nodes[share.node].transport, gpus=visible_gpus(core, share))
        for share in job.shares
    ]
    ranks = [(share.node, max(1, share.cpus // job.request.cpus_per_task)) for share in job.shares]
    agent = shlex.join([python, "-I", "-m", "raccoon.cli.job_agent", "rsh"])
    files = {
        NODE_FILE: "".join(f"{share.node}\n" * share.cpus for share in job.shares),
        # Each form breaks the other's reader.
        OPEN_MPI_FILE: "".join(f"{node} slots={count}\n" for node, count in ranks),
        MPICH_FILE: "".join(f"{node}:{count}\n" for node, count in ranks),
        AGENT_FILE: f'#!/bin/sh\nexec {agent} "$@"\n{json.dumps(allocation(core, tag, places)._asdict())}\n',
    }
    return files | with_foreign_variables(job, {}, lambda name: f"/{name}")[1]
