"""What the status page works out from a snapshot."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from raccoon.metrics.host import Host
from raccoon.model.job import NO_TASK, Job, Owner, Share
from raccoon.model.node import Node, NodeState
from raccoon.model.nodespec import parse_nodespec
from raccoon.model.reason import Code, Reason
from raccoon.model.request import JobRequest
from raccoon.model.rules import Closure
from raccoon.model.states import State
from raccoon.web import charts, history, nodes, pages, wording
from raccoon.web.jobs import Jobs, count_queues
from raccoon.web.query import Query
from raccoon.web.schedule import Schedule
from raccoon.web.snapshot import Daemon, Snapshot, Stay
from tests.pages import rows_of

NOW = 1_800_000_000
OWNER = Owner(1000, "ann", 100, "physics")
MEASURED = {"load_one": 3, "cpu_num": 4, "cpu_idle": 25, "mem_total": 4096, "mem_available": 1024}


def job(number, name="job", **fields):
    return Job(str(number), number, NO_TASK, OWNER, JobRequest(1, 3600, queue="batch", name=name), NOW, **fields)


def running(number, minutes_left, **cpus):
    shares = tuple(Share(*item) for item in cpus.items())
    return job(number, state=State.RUNNING, shares=shares, started_at=NOW - 3600 + 60 * minutes_left)


def stay(number, start, end, kind, **cpus):
    return Stay(job(number), NOW + 60 * start, NOW + 60 * end, tuple(Share(*item) for item in cpus.items()), kind)


def snapshot(count=2, active=(), waiting=(), **fields):
    listed = {f"n{number}": Node(f"n{number}", number, 4) for number in range(count)}
    jobs = {"active": {each.id: each for each in active}, "waiting": {each.id: each for each in waiting}}
    return Snapshot(NOW, **{"nodes": listed} | jobs | fields)


@pytest.mark.parametrize(
    ("kind", "gaps"), [("reserved", [(5, 1800), (4, 2700)]), ("planned", [(5, 2700), (1, math.inf)])]
)
def test_a_gap_ends_at_a_reserved_start_or_a_reservation_but_not_at_an_expected_start(kind, gaps):
    closure = Closure(frozenset({"n1"}), NOW + 2700, NOW + 9000, "reservation r1")
    state = snapshot(active=[running(1, 30, n0=3)], closures=[closure])
    assert Schedule(state, [stay(2, 30, 40, kind, n0=4)], "").gaps() == gaps


def test_a_node_that_is_down_or_reserved_now_has_no_gap():
    closure = Closure(frozenset({"n1"}), NOW - 60, NOW + 9000, "reservation r1")
    listed = {"n0": Node("n0", 0, 4, NodeState.DOWN), "n1": Node("n1", 1, 4)}
    assert Schedule(snapshot(nodes=listed, closures=[closure]), [], "").gaps() == []


@given(st.lists(st.tuples(st.integers(0, 30), st.integers(1, 29), st.integers(1, 4)), max_size=10))
def test_no_bar_hides_another_and_each_job_is_as_tall_as_its_processors(wanted):
    stays = [stay(index, at, at + length, "planned", n0=cpus) for index, (at, length, cpus) in enumerate(wanted)]
    state = snapshot()
    bars = Schedule(state, stays, "1h").bars(state.nodes["n0"])
    for index, one in enumerate(bars):
        for other in bars[:index]:
            across = min(one.left + one.width, other.left + other.width) - max(one.left, other.left)
            down = min(one.top + one.height, other.top + other.height) - max(one.top, other.top)
            assert min(across, down) < 0.05
    heights = [sum(bar.height for bar in bars if bar.stay == each) / each.shares[0].cpus for each in stays]
    assert heights == pytest.approx(heights[:1] * len(heights), abs=0.05)


def test_a_large_schedule_draws_like_neighbours_as_one_row():
    state = snapshot(1000, active=[running(1, 30, **{f"n{number}": 4 for number in range(10, 500)})])
    bands = Schedule(state, [], "").bands(nodes.all_rows(state))
    assert [len(band) for band in bands] == [10, 490, 500]
    assert b"n10 to n499" in pages.schedule(state, Query("schedule"))


def test_the_queue_follows_the_plan_skips_what_has_left_it_and_is_paged():
    waiting = [job(number) for number in range(1, 121)]
    state = snapshot(waiting=waiting, order=[job(999), waiting[7], waiting[2]])

    def ids(page):
        return [int(row.split()[0]) for row in rows_of(pages.queue(state, Query("queue", page=page), ()))]

    assert ids(1)[:4] == [8, 3, 1, 2]
    assert sorted(ids(1) + ids(2) + ids(3)) == list(range(1, 121))
    assert ids(9) == ids(3)


def test_a_queue_counts_all_the_processors_of_a_node_that_its_job_has_to_itself():
    alone = running(1, 30, n0=1)
    alone = alone._replace(request=alone.request._replace(nodespec=parse_nodespec("1#excl")))
    assert count_queues(snapshot(active=[alone, running(2, 30, n1=1)]))["batch"].used_cpus == 5


def test_a_name_of_markup_and_bytes_that_are_not_utf8_stays_text():
    state = snapshot(active=[running(1, 5, n0=4)._replace(request=job(1, '"><img>\udcff\u202e').request)])
    assert '"><img>\\xff\\u202e' in rows_of(pages.queue(state, Query("queue"), ()))[0]
    assert b"><img>" not in pages.schedule(state, Query("schedule"))


def test_hidden_names_are_taken_out_of_why_a_job_waits():
    reason = Reason(Code.LIMIT, "its turn: ann of physics may plan one job")
    state = snapshot(waiting=[job(1)], hide_names=True, why=lambda _: reason)
    assert Jobs(state).row(job(1)).reason == "its turn: … of … may plan one job"


def test_the_history_is_bounded_and_counts_local_nodes_as_one_machine():
    hosts = {name: Host(name, True, values=MEASURED) for name in ("n0", "n1", "far")} | {"off": Host("off", False)}
    kept = history.History()
    for second in range(history.MAX_SAMPLES + 10):
        kept.add(second, hosts, ["n0", "n1"], 0, 0)
    assert len(kept.samples) == history.MAX_SAMPLES
    assert kept.samples[-1].total[:5] == (6, 8, 6, 8 << 20, 6 << 20)
    assert kept.samples[-1].of("n1").load == 3
    assert math.isnan(kept.samples[-1].of("off").load)


def test_a_chart_breaks_where_a_host_was_silent():
    kept = history.History()
    for age, values in ((60, MEASURED), (45, MEASURED), (30, {}), (15, MEASURED)):
        kept.add(NOW - age, {"n0": Host("n0", bool(values), values=values)}, [], 0, 0)
    load = charts.of_host(snapshot(history=kept.samples), "n0")[0]
    assert (load.top, load.lines[0].path) == ("4", "M800,25.0 850,25.0h0M950,25.0h0")


def test_the_page_says_when_figures_are_stale_or_a_thread_is_stuck():
    daemon = Daemon(threads={"wiki": "ok"}, busy_seconds={"wiki": 30})
    page = pages.cluster(snapshot(hosts={"n0": Host("n0", True, reported_at=NOW - 300)}, daemon=daemon), Query())
    assert b"no node has reported for 5m" in page
    assert b"wiki thread has been stuck for 30s" in page
    fresh = snapshot(hosts={"n0": Host("n0", True, reported_at=NOW - 20)})
    assert b'class="warning">' not in pages.cluster(fresh, Query())


def test_a_host_that_is_only_monitored_has_a_page():
    state = snapshot(0, hosts={"store": Host("store", True, values=MEASURED)})
    assert rows_of(pages.node_list(state, Query("nodes"))) == ["store up monitored only 3 75% 3 MB of 4 MB"]
    assert b"only monitored" in pages.node(state, Query("node", name="store"))
    assert b"store: up, monitored only, load 3" in pages.cluster(state, Query())


def test_a_long_list_of_nodes_is_folded_or_cut_short():
    assert wording.node_set([f"n{number}" for number in range(1000)], 20) == "n[0-999]"
    assert wording.node_set([f"n{number}" for number in range(0, 128, 2)], 20) == "n[0,2,4,6] and 60 more"


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("cannot run /home/ann/secret: No such file or directory", "could not start: No such file or directory"),
        ("no way into: /home/ann/secret", "could not start"),
    ],
)
def test_a_failed_start_shows_no_path_however_it_is_worded(text, shown):
    failed = job(1, state=State.FAILED, reason=Reason(Code.START_FAILED, text))
    assert Jobs(snapshot()).row(failed).reason == shown
    assert b"secret" not in pages.job(snapshot(), Query("job"), failed, [(NOW, "failed", text, Code.START_FAILED)])


@pytest.mark.parametrize(("hide_names", "shown"), [(False, "no answer; also drained: by ann"), (True, "no answer")])
def test_the_drain_of_a_node_that_is_down_is_hidden_with_the_names(hide_names, shown):
    node = Node("n0", 0, 4, NodeState.DOWN, "no answer", drain_reason="by ann")
    assert nodes.row_of(snapshot(hide_names=hide_names)._replace(nodes={"n0": node}), "n0").reason == shown
