"""What a job's shepherd is told: the command, its environment and the files made for it."""

import hashlib
import os.path
import sys

from raccoon.daemon.core import Core
from raccoon.daemon.nodes import job_files
from raccoon.daemon.nodes.job_environment import build_environment
from raccoon.launch.spool import Attempt
from raccoon.model.job import Job
from raccoon.model.output import output_paths
from raccoon.model.text import from_bytes, to_bytes
from raccoon.shepherd.records import Spec
from raccoon.store import submissions


def job_tag(job: Job, attempt: Attempt) -> str:
    """Marks the processes of this attempt, and of no other in any instance."""
    return hashlib.sha256(to_bytes(f"{attempt.folder} {job.submitted_at}")).hexdigest()[:24]


def build_spec(core: Core, job: Job, attempt: Attempt) -> Spec:
    payload = submissions.payload(core.ledger.db, job.number)
    request, tag = job.request, job_tag(job, attempt)
    argv, workdir = list(payload.argv), request.workdir
    memory_bytes = sum(share.memory_bytes for share in job.shares)
    original = None
    if payload.script is not None:
        copy = attempt.path(job_files.SCRIPT_FILE)
        original = None if request.dialect else (os.path.join(request.workdir, argv[0]), copy)
        argv[:1] = [*_interpreter(payload.script), copy]
    if wrapper := core.settings.wrapper_for(request.queue):
        argv.insert(0, wrapper)
    if core.settings.runs_on_node(job.request):
        # The working directory may exist only on the node.
        argv, workdir = [*job_files.agent_command(sys.executable, "on-node"), workdir, *argv], "/"
        if core.inventory.nodes[job.shares[0].node].transport != "local":
            memory_bytes = 0  # all that the master runs for it is Raccoon's own
    stdout, stderr = output_paths(job)
    return Spec(
        tag=tag,
        user=job.owner.user,
        uid=job.owner.uid,
        gid=job.owner.gid,
        argv=argv,
        environment=build_environment(core, job, attempt, tag, payload.environment),
        workdir=workdir,
        umask=payload.umask,
        stdout=stdout,
        stderr=stderr,
        append=job.attempt > 1 or request.append_output,
        stdin=os.path.join(request.workdir, request.stdin) if request.stdin else None,
        original=original,
        files=job_files.files_for_master(core, job, tag, payload.script),
        wall_seconds=request.wall_seconds,
        grace_seconds=core.settings.kill_grace,
        memory_bytes=memory_bytes,
        cpu_seconds=request.cpu_seconds,
    )


def _interpreter(script: bytes) -> list[str]:
    """As the kernel reads a `#!` line: a program, and at most one argument."""
    line = script.partition(b"\n")[0]
    words = line[2:].strip().split(maxsplit=1) if line.startswith(b"#!") else []
    return [from_bytes(word) for word in words] or ["/bin/sh"]
