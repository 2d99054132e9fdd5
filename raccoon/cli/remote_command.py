"""Running a command on nodes as if it ran here: what bpsh, srun and the MPI agent share."""

import os
import resource
import signal
import sys
from collections.abc import Mapping, Sequence
from typing import NoReturn

from raccoon.cli import node_lists
from raccoon.client.caller import current_folder, current_umask, exact, own_environment
from raccoon.model.allocation import Allocation, Place
from raccoon.model.errors import RaccoonError
from raccoon.model.program import Program
from raccoon.model.text import printable
from raccoon.protocol.frames import Launch, write_all
from raccoon.protocol.ssh import MASTER_VARIABLE
from raccoon.remote.fanout import ABNORMAL, Fanout, Remote
from raccoon.remote.output import Layout
from raccoon.system.limits import soft_limits


def launch_here(argv: Sequence[str]) -> Launch:
    """The command with this process's environment, directory, umask and resource limits."""
    program = Program(
        argv=[exact(word) for word in argv],
        environment={exact(name): exact(value) for name, value in own_environment().items()},
        workdir=exact(current_folder()),
        umask=current_umask(),
        limits=soft_limits(),
    )
    return Launch(program, merged=os.path.sameopenfile(1, 2))


def run_on(
    allocation: Allocation,
    places: Sequence[Place],
    launch: Launch,
    layout: Layout,
    reads_input: bool = True,
    variables: Sequence[Mapping[str, str]] = (),
    keeps_open: bool = True,
) -> int:
    """The highest status. If the only command died of a signal, that is minus the signal.

    `variables`, if given, has further ones for each place.
    """
    if os.environ.get(MASTER_VARIABLE) and (near := next((p for p in places if p.transport == "local"), None)):
        raise RaccoonError(f"{near.name} can be reached only from the master itself")
    runs = [(place, _for_place(launch, allocation, place, rank)) for rank, place in enumerate(places)]
    for (_, each), more in zip(runs, variables, strict=False):
        each.program.environment.update(more)

    def on_end(remote: Remote) -> None:
        assert remote.status is not None
        died = remote.status < 0 and len(runs) > 1 and f"killed by signal {-remote.status}"
        if fault := remote.fault or died:
            write_all(2, f"bpsh: {remote.place.name}: {printable(fault)}\n".encode())

    fanout = Fanout(allocation, runs, layout)
    fanout.run(reads_input, on_end, keeps_open)
    statuses = [remote.status or 0 for remote in fanout.remotes]
    return statuses[0] if len(runs) == 1 else max((ABNORMAL if s < 0 else s for s in statuses), default=0)


def _for_place(launch: Launch, allocation: Allocation, place: Place, rank: int) -> Launch:
    variables = {"RACCOON_NODE": place.name, "BPROC_RANK": f"{rank:07d}"}
    if place.gpus is not None:
        variables["CUDA_VISIBLE_DEVICES"] = place.gpus
    if place.transport != "local":
        variables[MASTER_VARIABLE] = allocation.master
    node = "" if place is node_lists.MASTER else place.name
    program = launch.program._replace(environment=launch.program.environment | variables)
    return launch._replace(program=program, lease=allocation.lease, node=node)


def exit_as(status: int) -> NoReturn:
    """Die of the signal that killed the program, so that the caller sees just what it would have."""
    sys.stdout.flush()
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {-status})
        signal.raise_signal(-status)
    # Python's own tidying would add a tenth to a short command's time.
    os._exit(status)
