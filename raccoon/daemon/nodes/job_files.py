"""The files made for a job: its nodes in each form that a program reads, the MPI agent, and the copy of its script."""

import json
import shlex
import socket
import sys
from collections.abc import Sequence

from raccoon.daemon.core import Core
from raccoon.model.job import Job, Share
from raccoon.model.lease import AGENT_FILE, Allocation, Place
from raccoon.model.text import from_bytes
from raccoon.scripts.variables import with_foreign_variables
from raccoon.store import submissions

NODE_FILE = "nodes"
OPEN_MPI_FILE = "hosts.openmpi"
MPICH_FILE = "hosts.mpich"
SCRIPT_FILE = "script"


def agent_command(python: str, role: str) -> list[str]:
    return [python, "-I", "-m", "raccoon.cli.job_agent", role]


def allocation(core: Core, lease_id: str, places: list[Place]) -> Allocation:
    settings = core.settings
    master = settings.master_name or socket.gethostname()
    return Allocation(lease_id, str(core.instance.home), settings.node_python or sys.executable, master, places)


def visible_gpus(core: Core, share: Share) -> str | None:
    """A job that was given none of a node's GPUs is shown none."""
    return ",".join(map(str, share.gpus)) if share.gpus or core.inventory.nodes[share.node].gpus else None


def files_for_master(core: Core, job: Job, lease_id: str, script: bytes | None) -> dict[str, str]:
    return _files(core, job, lease_id, sys.executable, script)


def files_for_node(core: Core, job: Job, lease_id: str, node: str) -> dict[str, str]:
    runs_here = core.settings.runs_on_node(job.request) and node == job.shares[0].node
    script = submissions.payload(core.ledger.db, job.number).script if runs_here else None
    return _files(core, job, lease_id, core.settings.node_python or sys.executable, script)


def _files(core: Core, job: Job, lease_id: str, python: str, script: bytes | None) -> dict[str, str]:
    nodes = core.inventory.nodes
    places = [
        Place(share.node, nodes[share.node].number, nodes[share.node].transport, gpus=visible_gpus(core, share))
        for share in job.shares
    ]
    ranks = _ranks(job.shares, job.request.cpus_per_task)
    granted = json.dumps(allocation(core, lease_id, places)._asdict())
    files = {
        NODE_FILE: "".join(f"{share.node}\n" * share.cpus for share in job.shares),
        # Each form breaks the other's reader.
        OPEN_MPI_FILE: "".join(f"{node} slots={count}\n" for node, count in ranks),
        MPICH_FILE: "".join(f"{node}:{count}\n" for node, count in ranks),
        AGENT_FILE: f'#!/bin/sh\nexec {shlex.join(agent_command(python, "rsh"))} "$@"\n{granted}\n',
    }
    files |= with_foreign_variables(job, {}, lambda name: f"/{name}")[1]
    return files if script is None else files | {SCRIPT_FILE: from_bytes(script)}


def _ranks(shares: Sequence[Share], cpus_per_task: int) -> list[tuple[str, int]]:
    return [(share.node, max(1, share.cpus // cpus_per_task)) for share in shares]
