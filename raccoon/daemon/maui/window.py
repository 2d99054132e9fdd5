"""Which waiting jobs Maui is shown, and which of them it may start where. Belongs to the wiki thread.

A refused start costs Maui the rest of its iteration, so a job that is refused each time starves all behind it.
A job is therefore shown as Idle only if the gate would pass it, together with every job that is shown before it.
"""

import itertools
import time
from typing import NamedTuple

from raccoon.daemon.core import Core
from raccoon.daemon.maui.appointments import Appointments
from raccoon.daemon.maui.node_list import Needs, Roster
from raccoon.daemon.maui.shapes import shape_of
from raccoon.daemon.scheduling.gate import Gate
from raccoon.model.job import Job
from raccoon.sched.offers import Offers
from raccoon.sched.profile import NOW
from raccoon.wiki import limits

_LONGEST_HOLD_SECONDS = 30


class Showing(NamedTuple):
    job: Job
    ready: bool = False  # Idle, else Hold
    needs: Needs = Needs()
    task_nodes: tuple[str, ...] = ()  # one name for each processor, if Raccoon chooses the nodes
    reservations: str = ""
    is_due: bool = False  # its start time, if it has one, has come


class Window:
    def __init__(self, core: Core, gate: Gate) -> None:
        self._ledger, self._gate = core.ledger, gate
        self._appointments = Appointments(core)
        self._refusals: dict[str, tuple[int, float]] = {}  # how many, and until when the job is held for them

    def refused(self, job: Job) -> None:
        """Raccoon chooses this job's nodes from now on, and holds it for longer each time that does not help."""
        count = self._refusals.get(job.id, (0, 0))[0]
        self._refusals[job.id] = count + 1, time.monotonic() + min(2 * count, _LONGEST_HOLD_SECONDS)

    def showings(self, roster: Roster) -> list[Showing]:
        """As many as Maui has room for: those that are ready, best first, and then the others."""
        waiting, clock = self._ledger.waiting, time.monotonic()
        room = max(0, limits.JOBS - len(self._ledger.active))
        self._refusals = {job_id: entry for job_id, entry in self._refusals.items() if job_id in waiting}
        timeline = self._gate.timeline()
        booked = self._appointments.book(self._gate.reserving(), timeline, roster)
        ready = {
            job.id: Showing(job, True, Needs(), tuple(job._replace(shares=shares).task_nodes), access, start == NOW)
            for (job, start, _, shares), access in booked
            if start == NOW or job.request.begin_at > timeline.now
        }
        appointed, offers = {booking.job.id for booking, _ in booked}, Offers(timeline)
        # For the second or two until Maui has a new reservation, nothing is offered that could take its nodes.
        longest_seconds = self._appointments.unguarded_start - timeline.now - timeline.cluster.grace_seconds
        for job in self._gate.waiting(room) if room else ():
            refusal = self._refusals.get(job.id)
            if job.id in appointed or job.request.wall_seconds > longest_seconds or (refusal and refusal[1] > clock):
                continue
            needs = roster.needs_of(job.request)
            offer = offers.offer(job, choose_nodes=bool(refusal) or needs is None or shape_of(job.request).placed)
            if not offer.obstacle and roster.everything.issuperset(offer.task_nodes):
                ready[job.id] = Showing(
                    job, True, needs or Needs(), offer.task_nodes, "", job.request.begin_at <= timeline.now
                )
        others = (Showing(job) for job in waiting.values() if job.id not in ready)
        return list(itertools.islice(itertools.chain(ready.values(), others), room))
