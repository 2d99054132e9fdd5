"""The `submit` method. The xmlrpc thread admits the job; the wiki thread checks it against the cluster and commits."""

import grp
import os
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

from raccoon.daemon.api.admission import admit, faults_of
from raccoon.daemon.api.fields import SubmitFields
from raccoon.daemon.api.job_cap import JobCap
from raccoon.daemon.api.payload_checks import PayloadChecks
from raccoon.daemon.api.records import describe_fully
from raccoon.daemon.core import Core
from raccoon.daemon.dependencies import Dependencies
from raccoon.daemon.futures import then
from raccoon.daemon.methods import Caller
from raccoon.model import transitions
from raccoon.model.errors import Fault, RaccoonError
from raccoon.model.job import NO_TASK, Job, Owner, format_id
from raccoon.model.reason import Code, Reason
from raccoon.model.request import JobRequest, Payload
from raccoon.model.text import to_bytes
from raccoon.policy.admission import Admission
from raccoon.store import submissions

_SUBMITTED_HELD = Reason(Code.HELD, "submitted held; `cmalter --release` lets it go")


class Submitter:
    def __init__(self, core: Core, dependencies: Dependencies, cap: JobCap) -> None:
        self._core, self._dependencies, self._cap = core, dependencies, cap
        self._checks = PayloadChecks(core)

    def submit(self, caller: Caller, job: SubmitFields) -> Future[dict[str, Any]]:
        self._refuse_root(caller)
        owner, faults = _owner(caller, job.group)
        request = job.applied_to(JobRequest(program=job.argv[0][:4096]))
        request = request._replace(
            name=request.name or os.path.basename(request.program.rstrip("/"))[:255] or "job",
            mail_events=()
            if request.interactive and "mail_events" not in job.model_fields_set
            else request.mail_events,
        )
        if not request.workdir:
            faults.append("no working directory was given; set workdir")
        if request.interactive and request.array:
            faults.append("an interactive job cannot be an array; leave out -I or --array")
        admission = admit(self._core, owner, request)
        answer: Future[dict[str, Any]] = Future()
        return then(admission, self._core.wiki, lambda found: self._commit(owner, job, found, faults, answer), answer)

    def _refuse_root(self, caller: Caller) -> None:
        allowed = self._core.settings.allow_root_jobs
        if caller.uid == 0 and not (self._core.instance.kind != "system" if allowed is None else allowed):
            raise RaccoonError(
                "jobs as root are off; submit as an ordinary user, or set allow_root_jobs: true", Fault.FORBIDDEN
            )

    def _commit(
        self, owner: Owner, fields: SubmitFields, admitted: Admission, faults: list[str], answer: Future[dict[str, Any]]
    ) -> dict[str, Any]:
        core, request, notices = self._core, admitted.request, list(admitted.notices)
        # Before the faults, since the filter might by now refuse a job that it has already let in.
        if fields.token and (earlier := submissions.number_for_token(core.ledger.db, owner.uid, fields.token)):
            return {"id": str(earlier), "notices": []}
        # Before the other checks, which may look at every task.
        tasks = self._tasks(owner, request)
        faults = [*faults, *faults_of(core, owner, admitted)]
        notices += (f"{fault}; it may be there on the nodes" for fault in fields.missing_on_master)
        if self._paths_may_yet_appear(request):
            notices += (f"{fault}; the job fails unless that changes before it starts" for fault in fields.missing)
        else:
            faults += fields.missing
        if faults:
            raise RaccoonError("\n".join(faults))
        payload = _payload(fields)
        self._checks.require_executable_size(owner, request, payload)
        notices += self._checks.notices(owner, request, payload)
        if request.dependencies:
            request = request._replace(dependencies=self._dependencies.resolve(owner, request))
        if fields.dry_run:
            preview = describe_fully(Job("ID", 0, NO_TASK, owner, request, 0), {}, 0)
            return {"id": None, "notices": notices, "job": preview}
        with core.ledger.change() as change:
            number = submissions.add(change.db, owner, request, payload, change.now, fields.token)
            first = Job("", number, NO_TASK, owner, request, change.now, awaits_dependencies=bool(request.dependencies))
            if fields.hold:
                first = transitions.hold(first, "user", _SUBMITTED_HELD)
            _, _, _, *rest = first  # all but the id, number and task; `_replace` is too slow for 100,000
            change.add([Job._make((format_id(number, task), number, task, *rest)) for task in tasks])
            result = {"id": str(number), "notices": notices}
            # The caller need not wait for the listeners, which are half of a large array's cost.
            change.on_durable = lambda: answer.set_result(result)
        return result

    def _paths_may_yet_appear(self, request: JobRequest) -> bool:
        wrapper = self._core.settings.wrapper_for(request.queue)
        return bool(self._core.settings.runs_on_node(request) or request.dependencies or wrapper)

    def _tasks(self, owner: Owner, request: JobRequest) -> Sequence[int]:
        count = request.array.size if request.array else 1
        self._cap.require_room(owner, request, count)
        if count == 0:
            raise RaccoonError("the array has no tasks; a range must not end before it starts")
        return sorted(set(request.array.indices())) if request.array else [NO_TASK]


def _owner(caller: Caller, wanted: str) -> tuple[Owner, list[str]]:
    names = {gid: name for name, gid in caller.groups.items()}
    gid = caller.groups.get(wanted) if wanted else caller.gid
    if wanted.isdecimal() and gid is None and int(wanted) in names:
        gid = int(wanted)
    faults = []
    if gid is None:
        problem = f"you do not belong to group {wanted!r}" if _exists(wanted) else f"there is no group {wanted!r}"
        faults.append(f"{problem}; your groups are {', '.join(caller.groups)}")
    elif os.geteuid() != 0:
        if wanted and gid != os.getegid():
            faults.append(
                f"cannot run under group {wanted!r}: only a daemon run by root can change group. "
                f"Restart this instance with `sg {wanted} 'raccoon up'`"
            )
        gid = os.getegid()
    gid = caller.gid if gid is None else gid
    return Owner(caller.uid, caller.user, gid, names.get(gid, str(gid)), tuple(caller.groups)), faults


def _exists(group: str) -> bool:
    try:
        grp.getgrnam(group)
    except KeyError:
        return False
    return True


def _payload(fields: SubmitFields) -> Payload:
    pairs = (entry.partition("=") for entry in fields.environment)
    environment = {name: value for name, _, value in pairs if name}
    script = None if fields.script is None else to_bytes(fields.script)
    own_variables = tuple(name for name in dict.fromkeys(fields.own_variables) if name in environment)
    return Payload(fields.argv, environment, fields.umask, script, fields.limits, own_variables)


def install(core: Core, dependencies: Dependencies, cap: JobCap) -> None:
    core.methods.add("submit", Submitter(core, dependencies, cap).submit, brief=True)
    core.methods.add("resources", lambda caller: dict(core.settings.resources))
