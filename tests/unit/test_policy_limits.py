"""The submit filter's rules, caps, preemption and allocations, on a simulated clock."""

import pytest

from raccoon.config.loading import read_settings
from raccoon.model import transitions
from raccoon.model.errors import RaccoonError
from raccoon.model.nodespec import parse_nodespec
from raccoon.model.reason import NO_REASON
from raccoon.model.request import Array
from tests.harness import ROOT
from tests.policies import DAY, EPOCH, HOUR, Centre, owner

ALLOCATED = """
queues:
  regular: {preempts: {standby: requeue}}
  premium: {charge_factor: 2, priority: 5}
  special: {role: special}
  hold: {role: hold, charge_factor: 0.5}
  penalty: {role: hold}
  standby: {role: standby}
divisions: {earth: {hours_90d: 100}, closed: {cut_off: true}}
projects:
  ocean: {division: earth, hours_30d: 10, members: [ann]}
  ice: {division: earth, hold_queue: penalty, members: [ivy]}
  gone: {division: closed, members: [gil]}
  free: {members: [ben]}
"""


def started_at_once(site, jobs):
    ran = site.simulate((job, 100) for job in jobs)
    assert len(ran) == len(jobs)
    return sum(job.started_at == EPOCH for job in ran.values())


def windows(site, name, at):
    return next(found for account, found in site.policy.allocations(EPOCH + at) if account.name == name)


def test_every_fault_is_reported_at_once_with_what_to_change():
    site = Centre("""
        queues: {short: {allow: ["@staff"], max_time: 10m, max_processors: 4}, open: {}}
        per_user: {max_running_processors: 6}
        groups: {maths: {software: [matlab]}}
        projects: {theirs: {members: [ben]}, mine: {members: [ann]}}
    """)
    assert site.admit("ann", processors=8, project="theirs", program="/opt/bin/matlab").faults == (
        "queue short is not open to ann; choose one of open with -c",
        "queue short allows at most 10m; ask for less time",
        "queue short allows at most 4 processors for a job; ask for fewer",
        "ann does not belong to project theirs; name one of mine with -A",
        "only @maths may use matlab; ask an administrator for access",
        "user ann may use at most 6 processors at once; ask for fewer",
    )


def test_an_unknown_queue_with_no_near_match_still_says_what_to_try():
    assert Centre("queues: {batch: {}}").admit("ann", queue="normal").faults == (
        "there is no queue 'normal' (queues: batch); choose one with -c",
    )


def test_deny_overrules_allow():
    site = Centre('queues: {q: {allow: ["@staff"], deny: [ben]}}')
    assert not site.admit("ann", ["staff"]).faults
    assert "not open to ben" in site.admit("ben", ["staff"]).faults[0]


def test_a_queue_fills_in_what_a_script_leaves_out():
    site = Centre("queues: {q: {default_time: 2h, max_time: 90m, min_processors: 3, default_memory: 1kb}}")
    request, faults, notices = site.admit("ann", processors=0, wall_seconds=0, cpus_per_task=2)
    assert (request.processors, request.wall_seconds, request.memory_bytes, faults) == (4, 5400, 1024, ())
    assert len(notices) == 2
    assert "at least 3" in site.admit("ann", processors=2).faults[0]


def test_a_course_has_its_longer_limit_only_where_it_was_given():
    site = Centre("queues: {a: {max_time: 1h}, b: {max_time: 1h}}\ngroups: {course: {max_time: 4h, in_queues: [a]}}")
    assert not site.admit("ann", ["course"], wall_seconds=4 * HOUR).faults
    assert "at most 4h" in site.admit("ann", ["course"], wall_seconds=5 * HOUR).faults[0]
    assert "at most 1h" in site.admit("ann", ["course"], wall_seconds=4 * HOUR, queue="b").faults[0]
    assert "at most 1h" in site.admit("ben", wall_seconds=4 * HOUR).faults[0]


@pytest.mark.parametrize(
    "fields",
    [{"program": "./matlab"}, {"program": "/opt//x/../g16/run"}, {"resources": (("matlab", 1),)}],
)
def test_software_is_for_those_who_list_it(fields):
    site = Centre("groups: {maths: {software: [matlab, /opt/g16/*]}}\nusers: {ben: {software: [matlab, run]}}")
    assert not site.admit("ann", ["maths"], **fields).faults
    assert not site.admit("ben", **fields).faults
    assert len(site.admit("eve", **fields).faults) == 1


def test_a_job_is_charged_to_its_users_project_unless_it_names_one():
    site = Centre("""
        require_project: true
        users: {amy: {project: two}}
        projects: {open: {}, one: {members: ["@lab"]}, two: {members: [ann, amy]}}
    """)
    request, _, notices = site.admit("ann", ["lab"])
    assert (request.project, notices) == ("one", ("the job is charged to project one; -A chooses among one, two",))
    assert site.admit("amy", ["lab"]).request.project == "two"
    assert site.admit("eve").faults == ("every job needs a project here; name one of open with -A",)
    assert not site.admit("eve", project="open").faults
    assert "did you mean 'two'" in site.admit("ann", project="twoo").faults[0]


@pytest.mark.parametrize(
    ("settings", "running"),
    [
        ("per_user: {max_running_jobs: 6}", 6),
        ("per_user: {max_running_processors: 6}", 6),
        ("per_user: {max_running_jobs: 2}\nusers: {ann: {max_running_jobs: 6}}", 6),
        ("groups: {a: {per_user: {max_running_jobs: 6}}, b: {per_user: {max_running_jobs: 3}}}", 6),
        ("groups: {a: {max_running_jobs: 6}, b: {max_running_jobs: 6}}\nper_user: {max_running_jobs: 6}", 6),
        ("queues: {q: {max_running_jobs: 6, per_user: {max_running_jobs: 6, max_running_processors: 6}}}", 6),
        ("users: {ben: {max_running_jobs: 6}}", 10),
    ],
)
def test_a_cap_of_six_runs_exactly_six(settings, running):
    site = Centre(settings, processors=10)
    assert started_at_once(site, [site.job("ann", ["a", "b"]) for _ in range(10)]) == running


def test_a_groups_own_cap_is_for_its_members_together():
    site = Centre("groups: {a: {max_running_processors: 5, per_user: {max_running_jobs: 2}}}")
    assert started_at_once(site, [site.job(user, ["a"]) for user in ("ann", "ben", "cal") for _ in range(4)]) == 5


def test_queued_caps_count_an_arrays_tasks_and_an_altered_job_once():
    site = Centre("per_user: {max_queued_jobs: 4, max_queued_processors: 10}")
    jobs = site.queue("ann", 3, processors=2)

    def faults(replaced=(), **fields):
        return list(site.policy.counts.queued_faults(owner("ann"), site.admit("ann", **fields).request, replaced))

    assert not faults()
    assert "may have 4 jobs queued; it has 3, and this adds 2" in faults(array=Array(((1, 2, 1),)))[0]
    assert not faults(jobs[:1], processors=6)
    assert "may have 10 processors queued" in faults(jobs[:1], processors=7)[0]
    site.start(jobs[0])
    assert not faults(array=Array(((1, 2, 1),)))


@pytest.mark.parametrize(("how", "attempts", "ends_at"), [("suspend", 1, 1100), ("requeue", 2, 1400)])
def test_a_higher_queue_preempts_standby(how, attempts, ends_at):
    site = Centre(f"queues: {{high: {{preempts: {{idle: {how}}}}}, idle: {{role: standby}}}}", processors=1)
    low, high = site.job("ann", queue="idle"), site.job("ben", at=300)
    ran = site.simulate([(low, 1000), (high, 100)])
    assert ran[high.id].started_at == EPOCH + 300
    assert (ran[low.id].attempt, ran[low.id].ended_at) == (attempts, EPOCH + ends_at)


def test_flags_rise_with_use_and_clear_when_they_were_said_to():
    site = Centre(ALLOCATED)
    site.use("ann", 4, queue="premium")
    assert "ocean" not in site.policy.standings
    site.use("ann", 3, at=10 * DAY)
    assert site.policy.standings["ocean"].flags == ("H1",)
    month, quarter = windows(site, "ocean", 11 * DAY)
    assert (month.used_hours, month.flag, quarter.flag) == (11, "H1", None)
    assert month.clears_at == EPOCH + 30 * DAY + HOUR
    assert not site.policy.review(month.clears_at - 1)
    assert site.policy.review(month.clears_at)
    assert "ocean" not in site.policy.standings


def test_a_division_flags_all_its_projects_and_each_goes_to_its_own_hold_queue():
    site = Centre(ALLOCATED)
    site.start(site.job("ivy", processors=50))
    assert not site.policy.review(EPOCH + 2 * HOUR)
    assert site.policy.review(EPOCH + 2 * HOUR + 1)
    request, _, (notice,) = site.admit("ann", queue="premium")
    assert (request.queue, request.current_queue) == ("premium", "hold")
    assert notice.startswith("division earth is over its 90-day allocation (H2), so the job goes to queue hold")
    assert site.admit("ivy").request.current_queue == "penalty"
    assert [site.admit("ann", queue=queue).request.moved_to for queue in ("special", "standby", "penalty")] == [""] * 3


def test_held_work_runs_after_unflagged_work_and_before_standby_and_preempts_nothing():
    site = Centre(ALLOCATED)
    jobs = [site.job("gil"), site.job("ann", queue="premium"), site.job("ben")]
    victim = site.start(jobs[0])
    assert victim.request.current_queue == "standby"
    assert site.users_in_order(jobs) == "ann ben gil"
    site.use("ann", 11)
    assert site.users_in_order(jobs) == "ben ann gil"
    assert [site.rules.preemption(site.job(user), victim) for user in ("ben", "ann")] == ["requeue", None]


def test_flags_lower_a_job_on_a_site_without_hold_queues():
    site = Centre("projects: {p: {hours_30d: 1, members: [ann]}}")
    jobs = [site.job("ann"), site.job("ben")]
    site.use("ann", 2)
    assert site.users_in_order(jobs) == "ben ann"
    assert "waits behind other work" in site.admit("ann").notices[0]


def test_a_project_that_crosses_a_threshold_drops_behind_and_later_recovers():
    site = Centre("order: bps" + ALLOCATED, processors=1)
    ocean, other = [site.job("ann") for _ in range(20)], [site.job("ben") for _ in range(800)]
    ran = site.simulate((job, HOUR) for job in ocean + other)
    hours = [(ran[job.id].started_at - EPOCH) / HOUR for job in ocean]
    assert hours[:11] == list(range(0, 22, 2))
    assert hours[11] == 30 * 24 + 1


@pytest.mark.parametrize(("user", "start"), [("ben", 10), ("gil", 1000)])
def test_a_cut_off_project_cannot_book_its_way_past_other_work(user, start):
    site = Centre(ALLOCATED, processors=1)
    ordinary = [site.job("ann", wall_seconds=100) for _ in range(10)]
    booked = site.job(user, wall_seconds=100, begin_at=EPOCH + 10, reserve=True)
    assert site.simulate((job, 100) for job in (*ordinary, booked))[booked.id].started_at == EPOCH + start
    notices = site.admit(user, begin_at=EPOCH + 10, reserve=True).notices
    assert any("nothing is reserved" in notice for notice in notices) == (user == "gil")


@pytest.mark.parametrize("settings", ["queues: {q: {max_processors: 4}}", "per_user: {max_running_processors: 4}"])
def test_whole_nodes_count_against_limits_on_processors(settings):
    site = Centre(settings, processors=8)
    (fault,) = site.admit("ann", nodespec=parse_nodespec("1#excl")).faults
    assert "at most 4 processors" in fault and "whole nodes, with 8" in fault


def test_whole_nodes_count_against_a_running_cap():
    site = Centre("per_user: {max_running_processors: 8}", processors=4)
    site.nodes |= {f"n{number}": site.nodes["n0"]._replace(name=f"n{number}", number=number) for number in (1, 2, 3)}
    assert started_at_once(site, [site.job("ann", nodespec=parse_nodespec("1#excl")) for _ in range(4)]) == 2


def test_suspended_time_is_free_and_whole_nodes_are_charged_in_full():
    site = Centre(ALLOCATED, processors=8)
    job = site.start(site.job("ben", nodespec=parse_nodespec("1#excl")))
    site.policy.observe(job := transitions.suspend(job, "admin", NO_REASON, EPOCH + HOUR), EPOCH + HOUR)
    assert windows(site, "free", 5 * HOUR)[0].used_hours == 8
    site.policy.observe(job := transitions.resume(job, EPOCH + 5 * HOUR), EPOCH + 5 * HOUR)
    site.end(job, 6 * HOUR)
    assert windows(site, "free", 6 * HOUR)[0].used_hours == 16


def test_the_centres_example_splits_its_machine_and_keeps_a_cut_off_project_in_standby():
    site = Centre("")
    site.policy.configure(read_settings(ROOT / "conf/examples/two-facility-centre.yaml").site(), None)
    jobs = [site.job(group, [group]) for group in ("glaciers", "storms", "storms", "monsoon", "ccsm", "paleo")]
    assert site.users_in_order(jobs) == "storms ccsm monsoon paleo storms glaciers"
    special = site.job("ann", ["campaign", "storms"], queue="special")
    assert site.rules.limits_of(special.owner, special.request) == ()
    assert len(site.rules.limits_of(jobs[1].owner, jobs[1].request)[0].nodes) == 30


def test_the_labs_example_favours_one_course_and_has_evening_workstations():
    settings, site = read_settings(ROOT / "conf/examples/teaching-lab.yaml"), Centre("")
    site.policy.configure(settings.site(), None)
    assert settings.nodes[1].available.hours
    assert settings.nodes[1].names == settings.queues["evening"].nodes
    jobs = [site.job("ann", ["intro-programming"], wall_seconds=60), site.job("ben", ["parallel-computing"])]
    assert site.users_in_order(jobs) == "ben ann"
    assert len(site.admit("ann", ["intro-programming"], program="matlab").faults) == 2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("divisions: {earth: {}}\nprojects: {p: {division: eart}}", "line 2.*did you mean 'earth'"),
        ("facilities: {a/b: 1}", "does not list 'a'"),
        ("facilities: {a: 0}", "facilities.a"),
        ("facilities: {a: nan}", "facilities.a"),
        ("projects: {p: {facility: a//b}}", "is not a facility"),
        ("projects: {p: {hold_queue: batch}}", "role: hold"),
        ("queues: {a: {preempts: {b: suspend}}, b: {}}", "only a lower queue"),
        ("queues: {a: {role: special, nodes: n1}}", "may use all nodes"),
        ("nodes: [{names: n1}]\nqueues: {a: {nodes: n2}}", "does not list 'n2'"),
        ("users: {ann: {in_queues: [none]}}", "does not list 'none'"),
        ('groups: {"@staff": {}}', "without @"),
        ("require_project: true", "every job would be refused"),
    ],
)
def test_settings_that_could_not_work_are_refused(tmp_path, settings, message):
    (tmp_path / "raccoon.yaml").write_text(settings)
    with pytest.raises(RaccoonError, match=message):
        read_settings(tmp_path / "raccoon.yaml")


def test_one_fault_among_the_queues_does_not_make_them_all_seem_missing(tmp_path):
    (tmp_path / "raccoon.yaml").write_text("queues: {q: {role: hold, max_time: x}}\nprojects: {p: {hold_queue: q}}")
    with pytest.raises(RaccoonError) as refusal:
        read_settings(tmp_path / "raccoon.yaml")
    assert len(str(refusal.value).splitlines()) == 1
