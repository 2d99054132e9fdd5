"""Jobs, nodes and a scheduler on a fake clock, for tests of planning."""

import itertools

from raccoon.model.job import NO_TASK, Job, Owner
from raccoon.model.node import Node
from raccoon.model.nodespec import parse_nodespec
from raccoon.model.request import JobRequest
from raccoon.model.rules import Quota, StartRules
from raccoon.model.states import State
from raccoon.sched.cluster import Cluster
from raccoon.sched.explain import explain
from raccoon.sched.line import Policy
from raccoon.sched.scheduler import Scheduler
from raccoon.sched.simulation import Arrival, Simulation

GB = 1 << 30


def nodes(count, cpus, fast=(), **more):
    return {f"n{i}": Node(f"n{i}", i, cpus, properties=frozenset(["fast"] * (i in fast)), **more) for i in range(count)}


def make_job(number, size, limit=100, at=0, user="ann", **fields):
    """`size` is a number of processors or a node specification."""
    spec = parse_nodespec(size) if isinstance(size, str) else None
    request = JobRequest(spec.total_processors if spec else size, limit, spec, **fields)
    return Job(str(number), number, NO_TASK, Owner(sum(user.encode()), user, 0, "staff"), request, at)


def licences(count):
    return lambda job: [Quota(name, amount, count, f"{amount} {name}") for name, amount in job.request.resources]


class Bench:
    """Collect jobs with `add`, and then `run` them."""

    def __init__(self, machine, share_factor=1, grace_seconds=0, **policy):
        self.rules = StartRules()
        cluster = Cluster(machine, self.rules, (), share_factor, grace_seconds)
        self.scheduler = Scheduler(cluster, Policy(**{"order": "fifo"} | policy))
        self.simulation = Simulation(self.scheduler)
        self.history, self.arrivals = [], []
        self.simulation.on_change.append(lambda job, now: self.history.append((now, job)))
        self._numbers = itertools.count(1)

    def add(self, size, limit=100, at=0, runs=None, **fields):
        job = make_job(next(self._numbers), size, limit, at, **fields)
        self.arrivals.append(Arrival(job, runs or limit))
        return job

    def run(self, until=float("inf")):
        self.simulation.run(sorted(self.arrivals, key=lambda arrival: arrival.job.submitted_at), until)
        return self

    def times(self, job, state):
        return [now for now, seen in self.history if seen.id == job.id and seen.state is state]

    def start(self, job):
        return next(iter(self.times(job, State.RUNNING)), None)

    def placed(self, job):
        return next(sorted(seen.task_nodes) for _, seen in self.history if seen.id == job.id and seen.shares)

    def why(self, job, now):
        return explain(self.scheduler.snapshot(now, 100), job, now).reason.text
