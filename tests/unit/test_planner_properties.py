"""The planner against brute force, and against invariants that are checked without its own arithmetic."""

import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from raccoon.model.node import Node
from raccoon.model.rules import Closure, StartRules
from raccoon.model.states import State
from raccoon.sched.checks import Checks, shares_on
from raccoon.sched.cluster import Cluster
from raccoon.sched.feasibility import Feasibility
from raccoon.sched.search import earliest
from raccoon.sched.timeline import Timeline
from tests.planning import Bench, licences, make_job

SHARE_FACTOR, LICENCES = 2, 2
words = st.frozensets(st.sampled_from("abc"))
machines = st.lists(st.tuples(st.integers(1, 3), st.integers(0, 2), words), min_size=1, max_size=6).map(
    lambda rows: {
        f"n{i}": Node(f"n{i}", i, cpus, memory_bytes=4, gpus=gpus, properties=properties)
        for i, (cpus, gpus, properties) in enumerate(rows)
    }
)
groups = st.builds(
    lambda *parts: "".join(parts),
    st.sampled_from(["1", "1", "2", "3", "n0", "n1"]),
    st.sampled_from(["", "", ":a", ":b", ":a:c"]),
    st.sampled_from(["", "", ":ppn=2"]),
    st.sampled_from(["", "", "", ":gpus=1"]),
)
specs = st.lists(groups, min_size=1, max_size=3).map("+".join)
requests = st.fixed_dictionaries(
    {
        "size": st.integers(1, 5) | st.builds(str.__add__, groups | specs, st.sampled_from(["", "#shared", "#excl"])),
        "limit": st.integers(1, 40),
        "at": st.integers(0, 30),
        "memory_bytes": st.sampled_from([0, 0, 1, 3]),
        "memory_scope": st.sampled_from(["job", "node", "process"]),
        "resources": st.sampled_from([(), (), (("x", 1),), (("x", 2),)]),
    }
)
workloads = st.lists(st.tuples(requests, st.integers(1, 40)), min_size=6, max_size=20)


def suits(node, spec, group):
    has_words = set(spec.words(group)) <= {node.name, *node.properties}
    return has_words and node.cpus >= group.ppn and node.gpus >= group.gpus


@settings(max_examples=400)
@given(machines, specs)
def test_a_placement_is_found_exactly_when_brute_force_finds_one(machine, text):
    job = make_job(1, text)
    spec = job.request.nodespec
    places = [group for group in spec.groups for _ in range(group.nodes)]
    exists = any(
        all(suits(node, spec, group) for node, group in zip(chosen, places, strict=True))
        for chosen in itertools.permutations(machine.values(), len(places))
    )
    timeline = Timeline(Cluster(machine, StartRules()), 0)
    shares = timeline.place_now(timeline.demand(job), timeline.present())
    assert (shares is not None) == exists == (not Feasibility(machine).faults(job.request, ()))
    if shares:
        assert len({share.node for share in shares}) == len(places)
        assert all(suits(machine[share.node], spec, group) for share, group in zip(shares, places, strict=True))
        # As Maui would name them.
        names = sorted(job._replace(shares=shares).task_nodes, reverse=True)
        assert sorted(job._replace(shares=shares_on(timeline, job, names)).task_nodes, reverse=True) == names


def loaded_bench(machine, workload, **policy):
    bench = Bench(machine, SHARE_FACTOR, **policy)
    bench.rules.quotas.append(licences(LICENCES))
    bench.rules.closures.append(lambda now: [Closure(frozenset({"n0"}), 45, 55, "maintenance")])
    feasibility = Feasibility(machine)
    for fields, runs in sorted(workload, key=lambda entry: entry[0]["at"]):
        if not feasibility.faults(make_job(0, **fields).request, ()):
            bench.add(**fields, runs=min(runs, fields["limit"]))
    return bench


def assert_within_capacity(machine, active):
    assert sum(amount for job in active for _, amount in job.request.resources) <= LICENCES
    for node in machine.values():
        held = [(job, share) for job in active for share in job.shares if share.node == node.name]
        running = [(job.request, share.cpus) for job, share in held if job.state is State.RUNNING]
        left = node.cpus - sum(cpus for request, cpus in running if not request.shared)
        shared = [cpus for request, cpus in running if request.shared]
        assert max(shared, default=0) <= left and sum(shared) <= left * SHARE_FACTOR
        assert len(running) <= 1 or not any(request.exclusive for request, _ in running)
        assert sum(share.memory_bytes for _, share in held) <= node.memory_bytes
        assert sum(len(share.gpus) for _, share in held) <= node.gpus


@settings(max_examples=150)
@given(machines, workloads, st.sampled_from(["fifo", "balanced"]), st.sampled_from([None, "suspend", "requeue", "mix"]))
def test_every_job_finishes_and_nothing_is_ever_overcommitted(machine, workload, order, how):
    for index, (fields, _) in enumerate(workload):
        fields |= {
            "begin_at": fields["at"] + 20 * (index % 5 == 0),
            "reserve": index % 2 == 0,
            "queue": "ab"[index % 3 > 0],
        }
    bench = loaded_bench(machine, workload, order=order)
    if how:
        bench.rules.order = lambda jobs, now: sorted(jobs, key=lambda job: (job.request.queue, job.number))
        bench.rules.preemption = lambda job, other: (
            None
            if job.request.queue >= other.request.queue
            else ("suspend", "requeue")[other.number % 2]
            if how == "mix"
            else how
        )
    decide = bench.scheduler.decide

    def decide_and_pass_the_checks(now):
        decisions, checks = decide(now), Checks(Timeline(bench.scheduler.cluster, now))
        for victim, displacement, _ in decisions.preemptions:
            if displacement == "suspend":
                checks.suspend(victim)
        for job in decisions.resumptions:
            checks.resume(job)
        for start in decisions.starts:
            checks.start(start.job, start.shares)
        return decisions

    bench.scheduler.decide = decide_and_pass_the_checks
    latest = {}
    for now, job in bench.run(until=10_000).history:
        latest[job.id] = job
        if job.state is State.RUNNING:
            assert now >= job.request.begin_at and len(job.task_nodes) == job.request.processors
            assert (
                "n0" not in job.task_nodes
                or now >= 55
                or now + job.request.wall_seconds - job.elapsed_seconds(now) <= 45
            )
            assert_within_capacity(machine, [one for one in latest.values() if one.state in ("running", "suspended")])
    assert [job.state for job in latest.values()] == [State.COMPLETED] * len(bench.arrivals)


@settings(max_examples=150)
@given(machines, workloads, st.sampled_from(["fifo", "balanced"]))
def test_the_first_in_line_starts_no_later_than_it_was_promised(machine, workload, order):
    for fields, _ in workload:
        fields["resources"] = ()
    bench = loaded_bench(machine, workload, order=order)
    bench.rules.closures.clear()
    decide, promises = bench.scheduler.decide, []

    def decide_and_note_promises(now):
        decisions = decide(now)
        promises.extend(decisions.reservations)
        return decisions

    bench.scheduler.decide = decide_and_note_promises
    bench.run()
    assert all(bench.start(promise.job) <= promise.start for promise in promises)


@settings(max_examples=100)
@given(machines, workloads)
def test_the_earliest_start_is_the_first_moment_at_which_trying_every_one_finds_room(machine, workload):
    bench = loaded_bench(machine, workload)
    timeline = Timeline(bench.scheduler.cluster, 0)
    for index, (job, _) in enumerate(bench.arrivals):
        job = job._replace(request=job.request._replace(begin_at=1 + index * 7 % 20))
        demand, seconds = timeline.demand(job), job.request.wall_seconds

        def fits(start, job=job, demand=demand, seconds=seconds):
            closed = {name for one in timeline.closures_against(job, start, start + seconds) for name in one.nodes}
            vacancy = timeline.present()
            vacancy.shortages.clear()
            vacancy.rooms = {
                name: tuple(map(min, zip(*(profile.room(at, at) for at in range(start, start + seconds)), strict=True)))
                for name, profile in timeline.profiles.items()
                if name not in closed
            }
            return timeline.place_now(demand, vacancy)

        booking = earliest(timeline, job, demand)
        assert booking.start == next(filter(fits, itertools.count(job.request.begin_at)))
        timeline.book(booking)
