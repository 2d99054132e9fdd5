"""A site's policy at work, the same in the daemon and in a simulation. It reads no clock and no disk.

It is told of each new state of each job, and answers the scheduler's rules from what that has taught it.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import attrgetter
from typing import NamedTuple

from raccoon.model.job import Job, Owner
from raccoon.model.node import Node
from raccoon.model.request import JobRequest
from raccoon.model.rules import Displacement, NodeLimit, Order, StartRules
from raccoon.model.states import State
from raccoon.policy import admission
from raccoon.policy.allocations import Account, Books, Standing, Window, accounts_of, destination, role_of
from raccoon.policy.bps import Split
from raccoon.policy.caps import Counts
from raccoon.policy.fairshare import Tree
from raccoon.policy.footprint import Footprint
from raccoon.policy.ranking import Lanes, Place, Ranking, by_priority, submission
from raccoon.policy.site import LOW_ROLES, ROLES, Allocation, Site
from raccoon.policy.usage import Charge, Meter, PastUse

CHARGED = frozenset({State.STARTING, State.RUNNING, State.SUSPENDED})
_ROLE_WORDS = {
    "special": "special queue",
    "outside": "outside the split",
    "hold": "after unflagged work",
    "standby": "standby",
}


class FacilityShare(NamedTuple):
    name: str
    target: float  # each is a fraction
    actual: float


class _Run(NamedTuple):
    job: Job
    place: Place
    processors: int
    charge: Charge  # with no time in it yet

    def so_far(self, now: float) -> Charge:
        return self.charge._replace(seconds=self.job.elapsed_seconds(now), until=now)


class _Plain:
    """The scheduler's own order, within each priority."""

    def __init__(self, name: str, within: Order) -> None:
        self._name, self._within = name, within

    def path_of(self, project: str, user: str) -> tuple[str, ...]:
        return ()

    def order(self, lanes: Lanes, now: float) -> list[Job]:
        return [job for alike in by_priority(lanes) for lane in alike.values() for job in self._within(lane, now)]

    def reason(self, place: Place, now: float) -> str:
        return f"{self._name} order"


class SitePolicy:
    """`site`, `standings` and `admit` are for any thread, since those two values are only ever replaced whole."""

    def __init__(self, rules: StartRules) -> None:
        self._rules = rules
        self.books = Books()
        self.configure(Site(), lambda jobs, now: jobs)
        rules.quotas.append(lambda job: self.counts.quotas(job))
        rules.node_limits.append(self._node_limit)
        rules.may_book = self._may_book

    def configure(
        self,
        site: Site,
        within: Order,
        nodes: Callable[[], Mapping[str, Node]] = dict,
        jobs: Iterable[Job] = (),
        past: Iterable[PastUse] = (),
        now: float = 0,
    ) -> None:
        """Start afresh from the unfinished jobs and the stored use. `within` is the order if the site's is neither."""
        self._footprint = Footprint(site, nodes)
        self.site, self._nodes, self.counts = site, nodes, Counts(site, self._footprint)
        self._split = Split(site) if site.order == "bps" else None
        self._tree = Tree(site) if site.order == "fairshare" else None
        self._ranking: Ranking = self._split or self._tree or _Plain(site.order, within)
        self._limited = [account for account in accounts_of(site) if account.allocation != Allocation()]
        self._runs: dict[str, _Run] = {}
        self._places: dict[tuple[Owner, str, str], Place] = {}
        self.keeps_usage = bool(site.projects or self._tree)
        # A site that sets nothing pays nothing.
        self.watches_jobs = bool(self.keeps_usage or self._split or self.counts.counts_waiting)
        entries = site.queues_and_grants()
        has_ranks = any(entry.priority for entry in entries) or any(q.role != "normal" for q in site.queues.values())
        self._rules.order = self.order if self._split or self._tree or self._limited or has_ranks else None
        self._rules.preemption = self._preemption if any(queue.preempts for queue in site.queues.values()) else None
        if self._tree:
            for project, user, value, moment in past:
                self._tree.add(
                    self._tree.path_of(project, user), now, Meter(site.half_life_seconds, value, moment).read(now)
                )
        watched = list(jobs) if self.watches_jobs else []
        for job in sorted((job for job in watched if job.shares), key=attrgetter("started_at")):
            self.observe(job, now)
        # The flags depend on the running jobs, and the waiting jobs' places on the flags.
        self.standings: Mapping[str, Standing] = self.books.standings(self._limited, self._running(now), now)
        for job in watched:
            if not job.shares:
                self.observe(job, now)

    def admit(self, owner: Owner, request: JobRequest) -> admission.Admission:
        return admission.admit(self.site, self.standings, owner, request, self._footprint)

    def placed(self, request: JobRequest) -> JobRequest:
        """A waiting request, in the queue that its project's flags now call for."""
        moved_to = destination(self.site, self.standings.get(request.project), request)
        return request if moved_to == request.moved_to else request._replace(moved_to=moved_to)

    def observe(self, job: Job, now: float) -> None:
        if self.counts.counts_waiting:
            self.counts.observe(job)
        if self._split:
            is_ready = job.state is State.QUEUED and not job.awaits_dependencies and job.request.begin_at <= now
            self._split.note_waiting(job.id, self.place_of(job) if is_ready else None, now)
        if earlier := self._runs.get(job.id):
            if charge := self.charge_for(job, now):
                self._settle(earlier, charge, now)
            self._meter(self._runs.pop(job.id), -1, now)
        if job.state in CHARGED:
            run = self._runs[job.id] = earlier._replace(job=job) if earlier else self._begin(job, now)
            self._meter(run, 1, now)

    def charge_for(self, job: Job, now: float) -> Charge | None:
        """What a job is charged if this new state ends its run. It changes nothing."""
        if job.state in CHARGED or (run := self._runs.get(job.id)) is None:
            return None
        if job.ended_at is None:
            return run.so_far(now)
        return run.charge._replace(seconds=job.usage.wall_seconds, until=min(now, job.ended_at))

    def _begin(self, job: Job, now: float) -> _Run:
        request, queue = job.request, self.site.queue(job.request.current_queue)
        processors = request.processors
        if request.exclusive:
            nodes = self._nodes()
            processors = sum(nodes[node].cpus if node in nodes else cpus for node, cpus, *_ in job.shares)
        project = request.project if request.project in self.site.projects else ""
        charge = Charge(project, job.owner.user, processors * queue.charge_factor, 0, now, queue.role != "outside")
        run = _Run(job, self._place_in(job, request.current_queue, None), processors, charge)
        if self._split:
            self._split.note_start(run.place, request, now)
        if self._tree and charge.is_shared:
            self._tree.add(run.place.path, now, run.so_far(now).faded(self.site.half_life_seconds))
        return run

    def _settle(self, run: _Run, charge: Charge, now: float) -> None:
        if charge.project:
            self.books.add(charge)
        if self._tree and charge.is_shared:
            # The meter ran until now, which is too long if the job ended while the daemon was down.
            self._tree.add(run.place.path, now, (charge.seconds - run.job.elapsed_seconds(now)) * charge.rate)

    def _meter(self, run: _Run, sign: int, now: float) -> None:
        if run.job.state is State.SUSPENDED:
            return
        if self._split:
            self._split.note_processors(run.place, sign * run.processors, now)
        if self._tree and run.charge.is_shared:
            self._tree.add(run.place.path, now, rate=sign * run.charge.rate)

    def _running(self, now: float) -> dict[str, list[Charge]]:
        charges = defaultdict(list)
        for run in self._runs.values():
            charges[run.charge.project].append(run.so_far(now))
        return charges

    @property
    def has_allocations(self) -> bool:
        return bool(self._limited)

    @property
    def is_charging(self) -> bool:
        return bool(self._runs)

    def review(self, now: float) -> bool:
        """Bring the flags up to date. Returns whether any changed."""
        if not self._limited:
            return False
        standings = self.books.standings(self._limited, self._running(now), now)
        if standings == self.standings:
            return False
        self.standings, self._places = standings, {}
        return True

    def allocations(self, now: float) -> list[tuple[Account, list[Window]]]:
        running = self._running(now)
        return [(account, list(self.books.forecast(account, running, now))) for account in accounts_of(self.site)]

    def shares(self, now: float) -> list[FacilityShare]:
        """Of the top of the tree: of the busy processors under `bps`, and of faded use under `fairshare`."""
        ranking = self._split or self._tree
        weights = self.site.top_shares()
        uses = {name: ranking.use_of(name, now) for name in weights} if ranking else {}
        weight, use = sum(weights.values()), sum(uses.values()) or 1
        return [FacilityShare(name, weights[name] / weight, uses[name] / use) for name in uses]

    def _place_in(self, job: Job, queue: str, standing: Standing | None) -> Place:
        """Flags that find no queue to move a job to lower it all the same."""
        role = ROLES.index(role_of(self.site, standing, queue))
        path = self._ranking.path_of(job.request.project, job.owner.user)
        return Place(role, self.site.terms(job.owner, queue).priority, path)

    def place_of(self, job: Job) -> Place:
        """Of a waiting job, by the present flags, even if it has yet to be moved."""
        key = job.owner, job.request.queue, job.request.project if job.request.project in self.site.projects else ""
        if (place := self._places.get(key)) is None:
            queue = self.placed(job.request).current_queue
            place = self._places[key] = self._place_in(job, queue, self.standings.get(job.request.project))
        return place

    def order(self, jobs: Sequence[Job], now: float) -> list[Job]:
        roles: list[Lanes] = [{} for _ in ROLES]
        lanes: dict[tuple[Owner, str, str], list[Job]] = {}
        for job in sorted(jobs, key=submission):
            key = job.owner, job.request.queue, job.request.project
            if (lane := lanes.get(key)) is None:
                place = self.place_of(job)
                lane = lanes[key] = roles[place.role].setdefault(place, [])
            lane.append(job)
        return [job for alike in roles if alike for job in self._ranking.order(alike, now)]

    def reason(self, place: Place, now: float) -> str:
        """Why jobs with this place stand where they do."""
        words = [_ROLE_WORDS.get(ROLES[place.role]), f"priority {place.priority}" if place.priority else None]
        return "; ".join([*filter(None, words), self._ranking.reason(place, now)])

    def _may_book(self, job: Job) -> bool:
        """Or `-a +1s -R y` would take a flagged project's job past all the others."""
        return role_of(self.site, self.standings.get(job.request.project), job.request.queue) not in LOW_ROLES

    def _node_limit(self, owner: Owner, request: JobRequest) -> NodeLimit | None:
        return self.site.queue(request.queue).nodes

    def _preemption(self, waiting: Job, active: Job) -> Displacement | None:
        request = waiting.request
        how = self.site.queue(request.queue).preempts.get(active.request.current_queue)
        # A flagged job displaces nobody, whichever queue it asked for.
        if how is None or (request.project in self.standings and self.site.queue(request.queue).role != "special"):
            return None
        # A terminal session cannot be run again.
        return "suspend" if active.request.interactive else how
