"""The submit filter: completing a new or altered request, and finding its faults. Belongs to the xmlrpc thread."""

from concurrent.futures import Future
from typing import NamedTuple

from raccoon.daemon.core import Core
from raccoon.model.job import Owner
from raccoon.model.request import JobRequest
from raccoon.model.text import suggestion
from raccoon.model.units import format_duration


class Admission(NamedTuple):
    request: JobRequest
    faults: tuple[str, ...] = ()  # the request is refused if there are any
    notices: tuple[str, ...] = ()


def admit(core: Core, owner: Owner, request: JobRequest) -> Future[Admission]:
    """A future, because a site's filter program may take its time."""
    settings = core.settings
    faults, notices = [], []
    name = request.queue or settings.default_queue
    processors = request.processors or (request.nodespec.total_processors if request.nodespec else 0)
    if not processors:
        processors = request.cpus_per_task
        notices.append(f"no size was given, so the job gets {processors} processor" + "s" * (processors > 1))
    wall_seconds = request.wall_seconds
    if (queue := settings.queues.get(name)) is None:
        faults.append(
            f"there is no queue {name!r} (queues: {', '.join(settings.queues)}){suggestion(name, settings.queues)}"
        )
    elif not wall_seconds:
        wall_seconds = int(min(queue.default_time, queue.max_time or queue.default_time))
        notices.append(f"no time limit was given, so the job gets {format_duration(wall_seconds)}")
    elif queue.max_time and wall_seconds > queue.max_time:
        faults.append(f"queue {name} allows at most {format_duration(queue.max_time)}; ask for less time")
    request = request._replace(queue=name, processors=processors, wall_seconds=wall_seconds)
    future: Future[Admission] = Future()
    future.set_result(Admission(request, tuple(faults), tuple(notices)))
    return future
