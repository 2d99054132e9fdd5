#!/usr/bin/env python3
"""The CPU time of the longest scheduling pass over a long queue, for several kinds of queue.

With --live, also how late a deferred job starts on a real instance that is saturated, with and without `-R y`.
A pass is the longest that scheduling keeps a submission waiting. No two jobs are equal, which is the worst case.
"""

import argparse
import gc
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

from raccoon.client import Client
from raccoon.model import transitions
from raccoon.model.job import NO_TASK, Job, Owner, Share
from raccoon.model.node import Node
from raccoon.model.nodespec import parse_nodespec
from raccoon.model.request import JobRequest
from raccoon.model.rules import Quota, StartRules
from raccoon.sched.cluster import Cluster
from raccoon.sched.forecast import DEPTH, forecast
from raccoon.sched.line import Policy
from raccoon.sched.scheduler import Scheduler

CPUS, GB, NOW = 16, 1 << 30, 1e9
dice = random.Random(1)


def plain(processors: int, **fields: object) -> JobRequest:
    return JobRequest(processors, dice.randrange(600, 86_400))._replace(**fields)  # type: ignore[arg-type]


def shaped(text: str, **fields: object) -> JobRequest:
    spec = parse_nodespec(text)
    return plain(spec.total_processors, nodespec=spec, **fields)


def mixed() -> JobRequest:
    if dice.random() < 0.5:
        return plain(2 ** dice.randrange(9), memory_bytes=dice.randrange(1, 4) * GB, memory_scope="process")
    return shaped(f"{dice.randrange(1, 30)}:ppn={dice.choice((4, 8, 16))}+{dice.randrange(1, 5)}:fast")


# The share of the nodes that is busy, and the next waiting job given its number.
QUEUES: dict[str, tuple[float, Callable[[int], JobRequest]]] = {
    "full cluster": (1, lambda _: mixed()),
    "empty cluster, filling up": (0, lambda _: mixed()),
    "half idle, kept for a wide job": (0.5, lambda n: mixed()._replace(wall_seconds=90_000 + n) if n else plain(0)),
    "half idle, none fits in memory": (0.5, lambda n: shaped("600", memory_bytes=40 * GB + n, memory_scope="node")),
    "half idle, all wait for licences": (0.5, lambda _: plain(1, resources=(("matlab", 1),))),
    "full cluster, half may preempt": (1, lambda n: plain(dice.randrange(9_000, 16_000), queue="ab"[n % 2])),
    "full cluster, all with -R y": (1, lambda n: plain(2 ** dice.randrange(13), begin_at=NOW + 99 + n, reserve=True)),
}


def job(number: int, request: JobRequest) -> Job:
    user = dice.randrange(500)
    return Job(str(number), number, NO_TASK, Owner(user, f"user{user}", 0, "staff"), request, NOW - 60)


def build(node_count: int, job_count: int, busy: float, request_for: Callable[[int], JobRequest]) -> Scheduler:
    nodes = {
        f"n{i}": Node(f"n{i}", i, CPUS, memory_bytes=64 * GB, properties=frozenset(["fast"] * (i % 4 == 0)))
        for i in range(node_count)
    }
    rules = StartRules()
    rules.quotas.append(lambda one: [Quota(name, amount, 0, name) for name, amount in one.request.resources])
    if request_for(1).queue:
        rules.preemption = lambda one, other: "suspend" if one.request.queue == "a" and other.number % 2 else None
    running = [
        transitions.start(job(10**7 + i, plain(4)), (Share(f"n{i // 4}", 4, 8 * GB),), NOW - 30)
        for i in range(4 * int(node_count * busy))
    ]
    requests = (request_for(number) for number in range(job_count))
    # A request for no processors stands for one for all of them.
    waiting = [job(n, one._replace(processors=one.processors or node_count * CPUS)) for n, one in enumerate(requests)]
    return Scheduler(Cluster(nodes, rules, (transitions.begin(one, NOW - 30) for one in running)), Policy(), waiting)


def milliseconds(task: Callable[[], object]) -> float:
    began = time.process_time()
    task()
    return 1000 * (time.process_time() - began)


def sweep(scheduler: Scheduler) -> list[float]:
    def one_pass() -> None:
        for start in scheduler.decide(NOW).starts:
            scheduler.update(transitions.start(start.job, start.shares, NOW))

    costs = []
    while scheduler.has_more_to_judge:
        costs.append(milliseconds(one_pass))
    return costs


def measure(name: str, scheduler: Scheduler) -> None:
    gc.collect()
    costs = sweep(scheduler)
    scheduler.update(job(10**8, plain(1)))
    submission = sum(sweep(scheduler))
    outlook = milliseconds(lambda: forecast(scheduler.snapshot(NOW, DEPTH), NOW))
    print(f"{name:<34}{len(costs):>7}{max(costs):>12.0f}{sum(costs):>10.0f}{submission:>15.1f}{outlook:>13.0f}")


def lateness(reserve: bool) -> float:
    with tempfile.TemporaryDirectory() as home:
        command, environment = (
            [os.path.join(os.path.dirname(sys.executable), "raccoon")],
            os.environ | {"RACCOON_HOME": home},
        )
        subprocess.run(
            [*command, "up", "--nodes", "2", "--cpus", "2"], env=environment, check=True, capture_output=True
        )
        try:
            with Client(home) as client:
                common: dict[str, Any] = {"workdir": home, "mail_events": []}
                for index in range(24):
                    client.submit(["sleep", str(3 + index % 3)], processors=1, wall_seconds=6, **common)
                due = time.time() + 20
                deferred = client.submit(
                    ["true"], processors=4, wall_seconds=6, begin_at=due, reserve=reserve, **common
                )
                return float(client.wait(deferred, 120)[0]["started_at"] - due)
        finally:
            subprocess.run([*command, "down", "--cancel"], env=environment, check=True, capture_output=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=1_000)
    parser.add_argument("--jobs", type=int, default=10_000)
    parser.add_argument("--live", action="store_true", help="also time deferred starts, which takes a minute")
    options = parser.parse_args()
    print(f"{options.jobs:,} queued jobs on {options.nodes:,} nodes of {CPUS} processors")
    print(f"{'queue':<34}{'passes':>7}{'longest ms':>12}{'total ms':>10}{'submission ms':>15}{'forecast ms':>13}")
    for name, (busy, request_for) in QUEUES.items():
        measure(name, build(options.nodes, options.jobs, busy, request_for))
    if options.live:
        print(f"a deferred job starts {lateness(True):.2f} s late with -R y, and {lateness(False):.2f} s late without")


if __name__ == "__main__":
    main()
