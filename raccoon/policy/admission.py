"""The submit filter's own rules: fill in what a request leaves out, and find every fault in it."""

import os
from collections.abc import Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import NamedTuple

from raccoon.model.job import Owner
from raccoon.model.request import JobRequest
from raccoon.model.text import counted, suggestion
from raccoon.model.units import format_duration
from raccoon.policy.allocations import Standing, destination, role_of
from raccoon.policy.caps import pools_of
from raccoon.policy.footprint import Footprint
from raccoon.policy.site import LOW_ROLES, Queue, Site, is_listed

_MOST_NAMED = 12


class Admission(NamedTuple):
    request: JobRequest
    faults: tuple[str, ...] = ()  # the request is refused if there are any
    notices: tuple[str, ...] = ()


def admit(
    site: Site, standings: Mapping[str, Standing], owner: Owner, request: JobRequest, footprint: Footprint
) -> Admission:
    request, notices = _completed(site, owner, request)
    processors = footprint(request)
    faults = (
        *_queue_faults(site, owner, request, processors),
        *_project_faults(site, owner, request),
        *_software_faults(site, owner, request),
        *_cap_faults(site, owner, request, processors),
    )
    standing = standings.get(request.project)
    request = request._replace(moved_to=destination(site, standing, request))
    if standing and site.queue(request.queue).role not in ("special", "standby"):
        fate = f"goes to queue {request.moved_to}" if request.moved_to else "waits behind other work"
        notices.append(f"{standing.cause}, so the job {fate} for as long as that lasts; see `raccoon allocations`")
    if request.reserve and request.begin_at and (role := role_of(site, standing, request.queue)) in LOW_ROLES:
        notices.append(f"nothing is reserved for the job's start time while it ranks as {role} work")
    return Admission(request, faults, tuple(notices))


def _completed(site: Site, owner: Owner, request: JobRequest) -> tuple[JobRequest, list[str]]:
    name, notices = request.queue or site.default_queue, []
    queue = site.queue(name)
    processors = request.processors or (request.nodespec.total_processors if request.nodespec else 0)
    if not processors:
        processors = -(-queue.min_processors // request.cpus_per_task) * request.cpus_per_task
        notices.append(f"no size was given, so the job gets {counted(processors, 'processor')}")
    if not (wall_seconds := request.wall_seconds):
        wall_seconds = min(queue.default_seconds, site.terms(owner, name).max_seconds or queue.default_seconds)
        notices.append(f"no time limit was given, so the job gets {format_duration(wall_seconds)}")
    if queue.default_memory_bytes and not request.memory_bytes:
        request = request._replace(memory_bytes=queue.default_memory_bytes, memory_scope="process")
    project = request.project or next((grant.project for grant in site.grants_of(owner) if grant.project), "")
    if not project and (own := [key for key, entry in site.projects.items() if is_listed(owner, entry.members)]):
        project = own[0]
        if len(own) > 1:
            notices.append(f"the job is charged to project {project}; -A chooses among {_some(own)}")
    return request._replace(queue=name, processors=processors, wall_seconds=wall_seconds, project=project), notices


def _some(names: Iterable[str]) -> str:
    names = list(names)
    return ", ".join(names[:_MOST_NAMED]) + ", ..." * (len(names) > _MOST_NAMED)


def _is_open_to(queue: Queue, owner: Owner) -> bool:
    return (not queue.allow or is_listed(owner, queue.allow)) and not is_listed(owner, queue.deny)


def _fewer(request: JobRequest, processors: int) -> str:
    if request.exclusive and processors > request.processors:
        return f"#excl takes whole nodes, with {processors:,}, so leave it out or ask for fewer"
    return "ask for fewer"


def _queue_faults(site: Site, owner: Owner, request: JobRequest, processors: int) -> Iterator[str]:
    name = request.queue
    if (queue := site.queues.get(name)) is None:
        hint = suggestion(name, site.queues) or "; choose one with -c"
        yield f"there is no queue {name!r} (queues: {', '.join(site.queues)}){hint}"
        return
    if not _is_open_to(queue, owner):
        others = _some(key for key, other in site.queues.items() if _is_open_to(other, owner))
        advice = f"choose one of {others} with -c" if others else "ask an administrator for access"
        yield f"queue {name} is not open to {owner.user}; {advice}"
    terms = site.terms(owner, name)
    if terms.max_seconds and request.wall_seconds > terms.max_seconds:
        yield f"queue {name} allows at most {format_duration(terms.max_seconds)}; ask for less time"
    if terms.max_processors and processors > terms.max_processors:
        most = counted(terms.max_processors, "processor")
        yield f"queue {name} allows at most {most} for a job; {_fewer(request, processors)}"
    if processors < queue.min_processors:
        yield f"queue {name} takes jobs of at least {queue.min_processors:,} processors; ask for more, or use another"


def _project_faults(site: Site, owner: Owner, request: JobRequest) -> Iterator[str]:
    def is_open(name: str) -> bool:
        members = site.projects[name].members
        return not members or is_listed(owner, members)

    name = request.project
    if not site.projects or (name in site.projects and is_open(name)) or not (name or site.require_project):
        return
    usable = list(filter(is_open, site.projects))
    advice = f"name one of {_some(usable)} with -A" if usable else "ask an administrator to add you to a project"
    if not name:
        yield f"every job needs a project here; {advice}"
    elif name in site.projects:
        yield f"{owner.user} does not belong to project {name}; {advice}"
    else:
        yield f"there is no project {name!r}; {advice}{suggestion(name, usable)}"


def _software_faults(site: Site, owner: Owner, request: JobRequest) -> Iterator[str]:
    wanted = [{os.path.normpath(request.program), os.path.basename(request.program)}] if request.program else []
    for names in wanted + [{name} for name, _ in request.resources]:
        holders = [
            prefix + holder
            for prefix, grants in (("", site.users), ("@", site.groups))
            for holder, grant in grants.items()
            if grant.software and any(fnmatchcase(name, pattern) for name in names for pattern in grant.software)
        ]
        if holders and not is_listed(owner, frozenset(holders)):
            yield f"only {_some(holders)} may use {min(names, key=len)}; ask an administrator for access"


def _cap_faults(site: Site, owner: Owner, request: JobRequest, processors: int) -> Iterator[str]:
    """A job that is larger than a cap would wait for ever."""
    for pool in pools_of(site, owner, request.queue):
        if (most := pool.caps.max_running_processors) and processors > most:
            yield f"{pool.whose} may use at most {counted(most, 'processor')} at once; {_fewer(request, processors)}"
