"""One job as a Wiki record. Nothing that a user typed goes into it: not the job's name, project, queue or paths."""

import math
from typing import NamedTuple

from raccoon.daemon.maui import shapes
from raccoon.daemon.maui.memory import Words
from raccoon.daemon.maui.node_list import Roster
from raccoon.daemon.maui.shapes import Shape
from raccoon.daemon.maui.window import Showing
from raccoon.model.job import Job
from raccoon.model.states import State
from raccoon.wiki import replies

MAUI = "maui"  # in Job.suspended_by
_OTHERS = "others"
# In cleanup a job still has its processors.
_ACTIVE_STATES = {State.STARTING: "Starting", State.SUSPENDED: "Suspended"}


class Description(NamedTuple):
    state: str
    text: str
    tasks: int
    marks: frozenset[str] = frozenset()  # the attributes in it that Maui keeps if they are later left out


def _common(job: Job, shape: Shape, words: Words) -> dict[str, str | int | None]:
    owner = job.owner
    return {
        "UNAME": words.admit("user", owner.user) or words.admit("user", f"uid{owner.uid}") or _OTHERS,
        "GNAME": words.admit("group", owner.group) or words.admit("group", f"gid{owner.gid}") or _OTHERS,
        "WCLIMIT": job.request.wall_seconds,
        "QUEUETIME": int(job.submitted_at),
        "TASKS": shape.tasks,
        "DPROCS": shape.cpus_per_task,
        "DMEM": shape.memory_mb_per_task,
    }


def waiting(showing: Showing, roster: Roster, words: Words) -> Description:
    job, shape = showing.job, shapes.shape_of(showing.job.request)
    optional: dict[str, str | int | None] = {
        "NODES": shape.nodes,
        "TASKPERNODE": shape.tasks_per_node,
        "RFEATURES": showing.needs.features,
        "ROPSYS": showing.needs.os,
        "RARCH": showing.needs.arch,
        "RESACCESS": showing.reservations,
        "HOSTLIST": roster.joined(shapes.task_nodes(shape, showing.task_nodes)) if showing.task_nodes else None,
        # Maui counts whole seconds, and must be neither early nor needlessly late.
        "STARTDATE": (math.floor if showing.is_due else math.ceil)(job.request.begin_at) or None,
    }
    given = {key: value for key, value in optional.items() if value}
    text, marks = replies.attributes(_common(job, shape, words) | given), frozenset(given)
    return Description("Idle" if showing.ready else "Hold", text, shape.tasks, marks)


def is_set_aside(job: Job) -> bool:
    """Suspended by Raccoon. Maui frees processors only when it suspends a job itself, so this is sent with none."""
    return job.state is State.SUSPENDED and job.suspended_by != MAUI


def active(job: Job, roster: Roster, words: Words) -> Description:
    """A restarted Maui gives away the nodes of a job without a task list."""
    shape = shapes.shape_of(job.request)
    nodes = shapes.task_nodes(shape, job.task_nodes)
    if shape.cpus_per_task != shapes.WHOLE_NODE:
        per_cpu = min(share.memory_bytes / share.cpus for share in job.shares)
        shape = shape._replace(memory_mb_per_task=int(per_cpu * shape.cpus_per_task) // shapes.MB)
    values = _common(job, shape._replace(tasks=len(nodes)), words)
    values |= {
        "DDISK": 0,
        "STARTTIME": int(job.started_at or 0),
        "TASKLIST": "" if is_set_aside(job) else roster.joined(nodes),
    }
    return Description(_ACTIVE_STATES.get(job.state, "Running"), replies.attributes(values), len(nodes))


def last(job_id: str, job: Job | None, now: float) -> str:
    """For a job that has ended, that was never there, or that Maui has no more room for."""
    if job is None or job.ended_at is None:
        return replies.record(job_id, "Removed", now)
    state = "Removed" if job.state in (State.CANCELLED, State.LOST) or job.started_at is None else "Completed"
    text = replies.attributes({"COMPLETETIME": int(job.ended_at), "EXITCODE": job.exit_code})
    return replies.record(job_id, state, job.ended_at, text)
