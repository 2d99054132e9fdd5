"""What a job's hosts are told: its lease, its orders and, on the batch host, its program. Wiki thread only."""

import functools
import hashlib
import os.path
import sys
from typing import Any

from raccoon.daemon.core import Core
from raccoon.daemon.jobs import deadlines, files, takeover
from raccoon.daemon.jobs.attempt import AttemptState, HostLease
from raccoon.daemon.jobs.environment import build_environment
from raccoon.model.allocation import Place
from raccoon.model.job import MASTER_HOST, Job
from raccoon.model.output import output_paths
from raccoon.model.program import Program
from raccoon.model.states import State
from raccoon.model.text import from_bytes
from raccoon.protocol import node_socket
from raccoon.protocol.leases import Ending, Grant, Lease, Orders
from raccoon.store import database, submissions
from raccoon.system import open_files


class Specifications:
    def __init__(self, core: Core) -> None:
        self._core = core
        self._secret = database.secret(core.ledger.db)
        # Both grow with a job's nodes, and each of those is sent the same.
        self._files_for = functools.lru_cache(maxsize=2)(functools.partial(files.job_files, core))
        self._record_of = functools.lru_cache(maxsize=1)(takeover.encode_job)

    def paths(self, attempt: AttemptState) -> files.JobPaths:
        # With the secret in it, nobody can guess the scratch directory's name and make it first.
        tag = hashlib.sha256(f"{self._secret} {attempt.lease_id} {attempt.submitted_at}".encode()).hexdigest()[:24]
        directory = node_socket.job_directory(str(self._core.instance.home), attempt.lease_id)
        return files.JobPaths(tag, directory)

    def orders(self, job: Job, attempt: AttemptState, host: HostLease) -> Orders:
        settings = self._core.settings
        stop = attempt.unsaved_stop or (job.outcome and Ending(job.outcome, job.reason, ordered=True))
        # The other hosts go on until the program has ended, since it passes TERM on to its steps and may start more.
        has_ended = job.state is State.CLEANUP or bool(attempt.batch.report and attempt.batch.report.result)
        is_told = host is attempt.batch or has_ended
        return Orders(
            wall_seconds=job.request.wall_seconds,
            slack_seconds=deadlines.slack_seconds(self._core, job),
            grace_seconds=settings.kill_grace,
            kill_seconds=settings.kill_timeout,
            suspended_by=job.suspended_by,
            job_is_stopping=bool(stop),
            stop=stop if stop and is_told else None,
        )

    def grant(self, job: Job, attempt: AttemptState, host: HostLease) -> Grant:
        core, paths, is_batch = self._core, self.paths(attempt), host is attempt.batch
        # What a program runs on the master is held to the memory of the whole job.
        is_hosted = is_batch and not self._runs_on_node(job, attempt)
        lease = Lease(
            id=attempt.lease_id,
            tag=paths.tag,
            user=job.owner.user,
            uid=job.owner.uid,
            gid=job.owner.gid,
            node="" if host.link.is_local else host.link.name,
            cpus={share.node: job.cpus_held(share, core.inventory.nodes) for share in host.shares},
            directory=paths.directory,
            scratch=node_socket.scratch_directory(core.settings.scratch, attempt.lease_id, paths.tag),
            memory_bytes=sum(share.memory_bytes for share in (job.shares if is_hosted else host.shares)),
            cpu_seconds=job.request.cpu_seconds,
            interactive=job.request.interactive,
            start_seconds=attempt.start_by - core.wiki.now() if is_batch else None,
            stderr=output_paths(job)[1] if is_batch else None,
            submitted_at=job.submitted_at,
        )
        python = sys.executable if host.link.is_local else files.node_python(core)
        shared_files, script = self._files_for(job, paths.tag, python), None
        if is_batch:
            takeover.require_command(core.ledger.db, job)
            script = submissions.script(core.ledger.db, job.number)
        own_files = {} if script is None else {files.SCRIPT_FILE: from_bytes(script)}
        batch_host = MASTER_HOST if attempt.batch.link.is_local else attempt.batch.link.name
        return Grant(lease, shared_files | own_files, self._record_of(job, batch_host))

    def _runs_on_node(self, job: Job, attempt: AttemptState) -> bool:
        if not attempt.batch.link.is_local:
            return True
        return job.shares[0] in attempt.batch.shares and self._core.settings.runs_on_node(job.request)

    def terminal(self, job: Job, attempt: AttemptState) -> dict[str, Any]:
        """Give the way to a job's batch host, which is listed unless it is the master's, and to its shepherd there."""
        core, is_local = self._core, attempt.batch.link.is_local
        places = [] if is_local else [Place(job.batch_host, core.inventory.nodes[job.batch_host].number, "ssh")]
        allocation = files.allocation(core, self.paths(attempt).tag, places)
        if is_local:
            allocation = allocation._replace(python=sys.executable)
        return {"allocation": allocation._asdict(), "lease": attempt.lease_id}

    def program(self, job: Job, attempt: AttemptState) -> Program | None:
        """Build what the batch host is to run. None for a job that was taken over, whose node has it already."""
        request, paths, on_node = job.request, self.paths(attempt), self._runs_on_node(job, attempt)
        payload = submissions.payload(self._core.ledger.db, job.number)
        if not payload.argv:
            return None
        argv, original = list(payload.argv), None
        if payload.script is not None:
            copy = paths.file(files.SCRIPT_FILE)
            original = None if request.dialect else (os.path.join(request.workdir, argv[0]), copy)
            argv[:1] = [*_interpreter(payload.script), copy]
        if wrapper := self._core.settings.wrapper_for(request.queue):
            argv.insert(0, wrapper)
        stdout, stderr = output_paths(job)
        return Program(
            argv=argv,
            environment=build_environment(self._core, job, paths, payload, on_node),
            workdir=request.workdir,
            umask=payload.umask,
            # The daemons raise this one for themselves, and some programs break on a high one.
            limits={"nofile": open_files.AT_START} | payload.limits,
            stdin=os.path.join(request.workdir, request.stdin) if request.stdin else None,
            stdout=stdout,
            stderr=stderr,
            append=job.runs > 1 or request.append_output,
            original=original,
            needs_tmpdir=bool(request.dialect) and "TMPDIR" not in payload.own_variables,
            pinned=on_node,
        )


def _interpreter(script: bytes) -> list[str]:
    """Read a `#!` line as the kernel does: a program, and at most one argument."""
    line = script.partition(b"\n")[0]
    words = line[2:].strip().split(maxsplit=1) if line.startswith(b"#!") else []
    return [from_bytes(word) for word in words] or ["/bin/sh"]
