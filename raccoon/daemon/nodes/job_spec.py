"""What a job's shepherd is told: the command, its environment and the files made for it."""

import hashlib

from raccoon.daemon.core import Core
from raccoon.launch.spool import Attempt
from raccoon.model.job import NO_TASK, Job
from raccoon.model.output import output_paths
from raccoon.model.text import to_bytes
from raccoon.shepherd.records import TAG_VARIABLE, Spec
from raccoon.store import submissions

_NODE_FILE = "nodes"
_JOB_VARIABLES = frozenset(
    {
        *("NP", "BEOWULF_JOB_MAP", "NODES", "BPROC_RANK", TAG_VARIABLE),
        *("RACCOON_JOB_ID", "RACCOON_ARRAY_INDEX", "RACCOON_NODEFILE", "RACCOON_NODE"),
    }
)


def job_tag(job: Job, attempt: Attempt) -> str:
    """Marks the processes of this attempt, and of no other in any instance."""
    return hashlib.sha256(to_bytes(f"{attempt.folder} {job.submitted_at}")).hexdigest()[:24]


def build_spec(core: Core, job: Job, attempt: Attempt) -> Spec:
    payload = submissions.payload(core.ledger.db, job.number)
    request, tag = job.request, job_tag(job, attempt)
    numbers = [str(core.inventory.nodes[name].number) for name in job.task_nodes]
    environment = {name: value for name, value in payload.environment.items() if name not in _JOB_VARIABLES}
    environment |= {
        "NP": str(request.processors),
        "BEOWULF_JOB_MAP": ":".join(numbers),
        "NODES": ",".join(dict.fromkeys(numbers)),
        "RACCOON_JOB_ID": job.id,
        "RACCOON_HOME": str(core.instance.home),
        "RACCOON_NODEFILE": attempt.path(_NODE_FILE),
        TAG_VARIABLE: tag,
    }
    if job.task != NO_TASK:
        environment["RACCOON_ARRAY_INDEX"] = str(job.task)
    if "PWD" in environment:
        environment["PWD"] = request.workdir
    stdout, stderr = output_paths(job)
    return Spec(
        tag=tag,
        user=job.owner.user,
        uid=job.owner.uid,
        gid=job.owner.gid,
        argv=list(payload.argv),
        environment=environment,
        workdir=request.workdir,
        umask=payload.umask,
        stdout=stdout,
        stderr=stderr,
        append=job.attempt > 1,
        files={_NODE_FILE: "".join(f"{name}\n" for name in job.task_nodes)},
        wall_seconds=request.wall_seconds,
        grace_seconds=core.settings.kill_grace,
        memory_bytes=sum(share.memory_bytes for share in job.shares),
        cpu_seconds=request.cpu_seconds,
    )
