"""A site's policy and the scheduler, on a simulated clock."""

import itertools

import yaml

from raccoon.config.policy import PolicyKeys
from raccoon.model import transitions
from raccoon.model.job import NO_TASK, Job, Owner, Share
from raccoon.model.node import Node
from raccoon.model.reason import NO_REASON
from raccoon.model.request import JobRequest
from raccoon.model.rules import StartRules
from raccoon.model.states import State
from raccoon.policy.engine import SitePolicy
from raccoon.sched.cluster import Cluster
from raccoon.sched.line import Policy
from raccoon.sched.order import fifo
from raccoon.sched.scheduler import Scheduler
from raccoon.sched.simulation import Arrival, Simulation

HOUR, DAY = 3600, 86400
EPOCH = 20_000 * DAY


def owner(user, *groups):
    return Owner(1000, user, 1000, user, (user, *groups))


class Centre:
    def __init__(self, settings, processors=100):
        self.rules, self.nodes = StartRules(), {"n0": Node("n0", 0, processors)}
        self.policy = SitePolicy(self.rules)
        keys = PolicyKeys.model_validate(yaml.load(settings, yaml.BaseLoader) or {})
        self.policy.configure(keys.site(), fifo, lambda: self.nodes, now=EPOCH)
        self._numbers = itertools.count(1)

    def admit(self, user, groups=(), processors=1, wall_seconds=HOUR, **fields):
        return self.policy.admit(owner(user, *groups), JobRequest(processors, wall_seconds, **fields))

    def job(self, user, groups=(), at=0, **fields):
        request, faults, _ = self.admit(user, groups, **fields)
        assert not faults
        number = next(self._numbers)
        return Job(str(number), number, NO_TASK, owner(user, *groups), request, EPOCH + at)

    def queue(self, user, count=1, at=0, **fields):
        jobs = [self.job(user, at=at, **fields) for _ in range(count)]
        for job in jobs:
            self.policy.observe(job, EPOCH + at)
        return jobs

    def start(self, job, at=0):
        job = transitions.begin(transitions.start(job, (Share("n0", job.request.processors),), EPOCH + at), EPOCH + at)
        self.policy.observe(job, EPOCH + at)
        return job

    def end(self, job, at):
        self.policy.observe(transitions.end(job, State.COMPLETED, NO_REASON, EPOCH + at), EPOCH + at)
        self.policy.review(EPOCH + at)

    def use(self, user, hours, at=0, **fields):
        self.end(self.start(self.job(user, at=at, **fields), at), at + hours * HOUR)

    def order(self, jobs, at=0):
        return self.policy.order(jobs, EPOCH + at)

    def users_in_order(self, jobs, at=0):
        return " ".join(job.owner.user for job in self.order(jobs, at))

    def simulate(self, jobs_and_seconds, until=float("inf"), listener=None):
        simulation = Simulation(Scheduler(Cluster(self.nodes, self.rules), Policy()), self.policy)
        simulation.on_change += [listener] if listener else []
        arrivals = sorted(itertools.starmap(Arrival, jobs_and_seconds), key=lambda one: one.job.submitted_at)
        return {run.job.id: run.job for run in simulation.run(arrivals, EPOCH + until)}
