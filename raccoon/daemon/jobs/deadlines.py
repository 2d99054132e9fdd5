"""How long a start may take, how long a lease lasts, and how long a host may take to be clean."""

import time

from raccoon.daemon.core import Core
from raccoon.model.errors import Fault, RaccoonError
from raccoon.model.job import Job
from raccoon.model.node import NodeState
from raccoon.model.states import State
from raccoon.model.units import format_duration
from raccoon.protocol.leases import ATTACH_SECONDS

# For a host that answers, but is busy.
_BUSY_SECONDS = 10
# Killing takes a moment.
_MARGIN_SECONDS = 3


def start_seconds(core: Core) -> float:
    """Say how long a job's hosts may take to be ready, and its program to be started."""
    return core.settings.node_timeout + core.inventory.longest_prologue_seconds + _BUSY_SECONDS


def slack_seconds(core: Core, job: Job) -> float:
    """Say how much longer than its job's time limit a lease lasts. It begins before the program, and ends after it."""
    return start_seconds(core) + (ATTACH_SECONDS if job.request.interactive else 0) + core.settings.kill_grace


def seconds_until_expiry(core: Core, job: Job, wall_seconds: float, used_seconds: float) -> float:
    """Say how long it is until a host that is out of reach is sure to have ended the job."""
    return max(0, wall_seconds - used_seconds) + slack_seconds(core, job) + _MARGIN_SECONDS


def cleanup_seconds(core: Core, node_count: int) -> float:
    """Say how long a host may take to be clean. Its own deadlines are shorter, so this is for a daemon at fault."""
    settings = core.settings
    hooks = core.inventory.longest_prologue_seconds + core.inventory.longest_epilogue_seconds
    return settings.kill_grace + 3 * settings.kill_timeout + node_count * hooks + 2 * _BUSY_SECONDS


def require_no_old_copy(core: Core, job: Job) -> None:
    """Refuse to requeue a finished job that one of its nodes, being down, may still be running."""
    if job.state is State.COMPLETED or not job.batch_host:
        return
    left = seconds_until_expiry(core, job, job.request.wall_seconds, job.usage.wall_seconds)
    if (left := left + (job.ended_at or 0) - time.time()) <= 0:
        return
    for share in job.shares:
        node = core.inventory.nodes.get(share.node)
        is_down = node is not None and node.state is NodeState.DOWN and node.transport != "local"
        if is_down and share.node not in core.inventory.powered_off:
            raise RaccoonError(
                f"cannot requeue job {job.id} yet: its node {share.node} is down, and may still be running it; "
                f"try again once the node is back, or in {format_duration(round(left) + 1)}, "
                f"or after an administrator's `raccoon drain {share.node} --powered-off`",
                Fault.WRONG_STATE,
            )
