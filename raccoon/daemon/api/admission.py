"""The submit filter, which every new or altered request passes: the site's own program, and then its rules."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from raccoon.daemon.core import Core
from raccoon.daemon.site.filter_program import consult
from raccoon.model.job import Job, Owner
from raccoon.model.request import JobRequest
from raccoon.policy.admission import Admission

# Its threads start only when needed, so a site without a filter program has none.
_FILTERS = ThreadPoolExecutor(8, "filter")


def admit(core: Core, owner: Owner, request: JobRequest) -> Future[Admission]:
    """On the xmlrpc thread. A future, because a site's filter program may take its time."""
    settings, admitted = core.settings.filter, core.policy.admit(owner, request)

    def filtered() -> Admission:
        changed, faults, notices = consult(settings, owner, request, admitted.request)
        final = core.policy.admit(owner, changed)
        return Admission(final.request, faults + final.faults, notices + final.notices)

    if settings.program:
        return _FILTERS.submit(filtered)
    future: Future[Admission] = Future()
    future.set_result(admitted)
    return future


def faults_of(core: Core, owner: Owner, admitted: Admission, replaced: Sequence[Job] = ()) -> list[str]:
    """On the wiki thread: the faults found so far, and those that depend on the nodes and the other jobs."""
    request, rules = admitted.request, core.rules
    return [
        *admitted.faults,
        *(fault for check in rules.request_checks for fault in check(owner, request)),
        *(fault for check in rules.queued_checks for fault in check(owner, request, replaced)),
    ]
