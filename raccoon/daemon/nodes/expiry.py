"""How long a lease lasts, and so how long a job may go on running on a node that is out of reach."""

import time

from raccoon.daemon.core import Core
from raccoon.model.errors import Fault, RaccoonError
from raccoon.model.job import Job
from raccoon.model.node import NodeState
from raccoon.model.states import State
from raccoon.model.units import format_duration
from raccoon.shepherd.supervisor import ATTACH_SECONDS

# A node looks at its leases once a second, and killing takes a moment.
_MARGIN_SECONDS = 3


def term_seconds(core: Core, job: Job) -> float:
    """A lease begins before its job does, by as long as the slowest node takes to be ready."""
    waiting = core.settings.node_timeout + core.inventory.longest_prologue_seconds
    return job.request.wall_seconds + core.settings.kill_grace + waiting + ATTACH_SECONDS * job.request.interactive


def seconds_past_end(core: Core, job: Job) -> float:
    """How long after a job's end all its leases are sure to have expired."""
    return term_seconds(core, job) - job.usage.wall_seconds + _MARGIN_SECONDS


def require_no_old_copy(core: Core, job: Job) -> None:
    """For a finished job. Nothing records whether its nodes were clean, so any that is down is in doubt."""
    if job.state is State.COMPLETED or not job.usage.wall_seconds:
        return
    left = (job.ended_at or 0) + seconds_past_end(core, job) - time.time()
    for share in job.shares if left > 0 else ():
        node = core.inventory.nodes.get(share.node)
        is_down = node is not None and node.state is NodeState.DOWN and node.transport != "local"
        if is_down and share.node not in core.inventory.powered_off:
            raise RaccoonError(
                f"cannot requeue job {job.id} yet: its node {share.node} is down, and may still be running it; "
                f"try again once the node is back, or in {format_duration(round(left) + 1)}, "
                f"or after an administrator's `raccoon drain {share.node} --powered-off`",
                Fault.WRONG_STATE,
            )
