"""Requests and site rules mean the same under real Maui. These run when RACCOON_TEST_MAUI names its install prefix."""

import itertools
import os
import time
from collections import Counter

import pytest

from tests.harness import until
from tests.maui import SETTINGS
from tests.sandbox import GROUPS

NODES = """\
resources: {matlab: 2}
nodes:
  - {names: "n[0-1]", transport: local, cpus: 2, memory: 4gb, arch: x86_64}
  - {names: n2, transport: local, cpus: 2, memory: 4gb, arch: x86_64, properties: [fast]}
  - {names: n3, transport: local, cpus: 2, memory: 8gb, arch: aarch64, properties: [fast], gpus: 2}
"""
TWO_PROCESSORS = "nodes: [{names: n0, transport: local, cpus: 2}]\n"
WAIT_FOR_GO = "until [ -e go ]; do sleep 0.1; done"


@pytest.fixture
def site(sandbox, maui):
    """Maui never has to be refused, since it is shown only what may start."""
    yield sandbox.site
    assert "STARTJOB refused" not in sandbox.site.log()


def with_commands(maui):
    return f"wiki: {{maui_prefix: {maui.prefix}, maui_home: {maui.home}}}\n"


def ask(site, resources, script="sleep 600", *flags, time="5"):
    return site.submit("-l", resources, "-t", time, *flags, "sh", "-c", script)


def nodes_of(site, job_id):
    return Counter(site.reaches(job_id, "running")["task_nodes"])


def end(site, *job_ids):
    site.run("cmcancel", *job_ids)
    site.client.wait(list(job_ids), 60)


def test_node_specifications_land_where_they_ask(site, maui):
    site.up(settings=SETTINGS + NODES)
    maui.start()
    for resources, wanted in (
        ("nodes=2+2:ppn=2:fast", {"n0": 1, "n1": 1, "n2": 2, "n3": 2}),
        ("nodes=2:fast", {"n2": 1, "n3": 1}),
        ("nodes=4", {"n0": 1, "n1": 1, "n2": 1, "n3": 1}),
        ("nodes=n1:ppn=2", {"n1": 2}),
        ("nodes=1,arch=AArch64", {"n3": 1}),
        ("nodes=n0:ppn=2+n3#excl", {"n0": 2, "n3": 1}),
    ):
        job_id = ask(site, resources)
        assert nodes_of(site, job_id) == wanted, resources
        end(site, job_id)
    tasks = site.shell("sleep 600", "--cpus-per-task", 2, processors=4)
    assert list(nodes_of(site, tasks).values()) == [2, 2]


def test_a_job_of_several_groups_is_reserved_for_and_follows_a_change(site, maui):
    site.up(settings=SETTINGS + NODES)
    blocker = ask(site, "nodes=n3:ppn=2", time="10")
    mixed = ask(site, "nodes=2:ppn=2+2:ppn=2:fast")
    too_long = site.shell("sleep 600", time="30")
    maui.start()
    assert site.output(site.shell("echo backfilled", time="1")) == "backfilled\n"
    maui.shows({blocker: "Running", mixed: "Idle", too_long: "Idle"})
    site.run("cmalter", mixed, "-l", "nodes=2:ppn=2")
    assert list(nodes_of(site, mixed).values()) == [2, 2]
    site.reaches(too_long, "running")


def test_excl_takes_whole_nodes_and_shared_does_not_oversubscribe(site, maui):
    site.up(settings=SETTINGS + NODES)
    alone = ask(site, "nodes=3#excl")
    sharing = [ask(site, "nodes=1#shared") for _ in range(3)]
    states = {alone: "Running", sharing[0]: "Running", sharing[1]: "Running", sharing[2]: "Idle"}
    maui.start().shows(states)
    assert list(nodes_of(site, alone).values()) == [1, 1, 1]
    assert nodes_of(site, alone).keys().isdisjoint(nodes_of(site, sharing[0]) + nodes_of(site, sharing[1]))
    maui.kill()
    maui.start().shows(states)
    end(site, alone)
    site.reaches(sharing[2], "running")


def test_memory_is_scheduled(site, maui):
    site.up(settings=SETTINGS + NODES)
    large, second = ask(site, "nodes=1,mem=6gb"), ask(site, "nodes=1,mem=6gb")
    spread = site.shell("sleep 600", "-l", "mem=12gb", processors=3)
    maui.start().shows({large: "Running", second: "Idle", spread: "Running"})
    assert nodes_of(site, large) == {"n3": 1}
    assert nodes_of(site, spread) == {"n0": 1, "n1": 1, "n2": 1}
    end(site, large)
    assert nodes_of(site, second) == {"n3": 1}


def test_a_job_is_held_until_its_gpus_and_licences_are_free(site, maui):
    site.up(settings=SETTINGS + NODES)
    both, one = ask(site, "nodes=1:gpus=2"), ask(site, "nodes=1:gpus=1", "echo $CUDA_VISIBLE_DEVICES")
    licensed = [ask(site, "nodes=1,matlab=1") for _ in range(3)]
    maui.start().shows(
        {both: "Running", one: "Hold", licensed[0]: "Running", licensed[1]: "Running", licensed[2]: "Hold"}
    )
    assert "matlab" in site.run("cmstat", "--why", licensed[2]).stdout
    end(site, both, *licensed)
    assert site.output(one) == "0\n"


def test_a_job_whose_gpus_are_free_is_not_starved_of_processors(site, maui):
    site.up(settings=SETTINGS + "nodes: [{names: n0, transport: local, cpus: 2, gpus: 1}]\n")
    busy = site.shell("sleep 600")
    maui.start().shows({busy: "Running"})
    gpu = ask(site, "nodes=1:ppn=2:gpus=1")
    later = site.shell("sleep 600", time="60")
    maui.shows({busy: "Running", gpu: "Idle", later: "Idle"})
    end(site, busy)
    site.reaches(gpu, "running")


def test_a_deferred_job_is_never_early_and_follows_a_change_of_its_time(site, maui):
    site.up(settings=SETTINGS + NODES)
    maui.start()
    soon, tomorrow = site.shell("true", "-a", "+3s"), site.shell("true", "-a", "+24h")
    job = site.ended(soon)
    assert job["started_at"] >= job["begin_at"]
    assert "StartDate" in maui.says("checkjob", tomorrow)
    site.run("cmalter", tomorrow, "-a", "+1s")
    assert site.ended(tomorrow)["state"] == "completed"


@pytest.mark.parametrize("reserve", ["y", "n"])
def test_on_a_saturated_cluster_only_a_reserved_start_keeps_its_time(site, maui, reserve):
    site.up(settings=SETTINGS + NODES + with_commands(maui))
    site.shell("sleep 3", "--array", "1-8", time="6s")
    maui.start()
    until(lambda: "Running" in maui.states().values(), "the first jobs")
    wanted = site.shell("true", "-a", "+12s", "-R", reserve, processors=7, time="1")
    site.shell("sleep 20", "--array", "1-8", time="10")
    job = site.ended(wanted)
    late_seconds = job["started_at"] - job["begin_at"]
    assert 0 <= late_seconds < 2 if reserve == "y" else late_seconds > 5
    until(lambda: "raccoon-" not in maui.says("showres"), "the reservations to be released")


def test_a_reservation_keeps_licences_and_survives_restarts_of_both_sides(site, maui):
    site.up(settings=SETTINGS + NODES + with_commands(maui))
    maui.start()
    wanted = ask(site, "nodes=1:ppn=2+n3,matlab=2", "true", "-a", "+1h", "-R", "y")

    def reserved():
        return sorted(line.split()[0] for line in maui.says("showres").splitlines() if "raccoon-" in line)

    until(lambda: len(reserved()) == 2, "one reservation for each size of share")
    overlapping, short = ask(site, "nodes=1,matlab=1", time="120"), ask(site, "nodes=1,matlab=1", "true")
    assert site.ended(short)["state"] == "completed"
    assert maui.states()[overlapping] == "Hold"
    maui.kill()
    (maui.home / "maui.ck").unlink(missing_ok=True)
    maui.start()
    until(lambda: len(reserved()) == 2, "the reservations to be made again")
    maui.run("schedctl", "-s")
    end(site, wanted)
    site.kill_daemon()
    site.up()
    maui.run("schedctl", "-r")
    until(lambda: not reserved(), "the leftovers to be released")
    site.reaches(overlapping, "running")


def test_a_reservation_is_refused_without_the_commands_or_the_rights(sandbox, site, maui):
    def refusal():
        return site.run("cmsubmit", "-p", 1, "-t", 1, "-a", "+1h", "-R", "y", "true", status=None).stderr

    site.up(settings=SETTINGS + NODES)
    assert "wiki.maui_prefix does not say" in refusal()
    site.configure(SETTINGS + NODES + with_commands(maui).replace("{", "{user: ops, "))
    site.run("raccoon", "reload")
    maui.configure(maui.shipped_cfg("ops"))
    for path in (maui.home, *maui.home.iterdir()):
        os.chown(path, GROUPS["ops"], GROUPS["ops"])
    maui.start(*sandbox.as_user("ops"))
    until(lambda: "lacks Maui's administrator rights" in refusal(), "the refusal")


def test_jobs_keep_out_of_reservations_for_others(sandbox, site, maui):
    site.up(settings=SETTINGS + NODES)
    site.run("raccoon", "reserve", "add", "n[0-1]", "--start", "+30m", "--for", "1h")
    site.run("raccoon", "reserve", "add", "n3", "--for", "2h", "--users", "ann")
    first, second = site.shell("sleep 600", processors=2, time="60"), site.shell("sleep 600", time="60")
    maui.start()
    assert nodes_of(site, first) == {"n2": 2}
    assert set(site.ended(site.shell("true", processors=4))["task_nodes"]) == {"n0", "n1"}
    anns = site.run(*sandbox.as_user("ann"), "cmsubmit", "-p", 2, "-t", 60, "true").stdout.strip()
    assert site.ended(anns)["task_nodes"] == ["n3", "n3"]
    assert site.job(second)["state"] == "queued"
    end(site, first)
    assert nodes_of(site, second) == {"n2": 1}


def test_a_workstation_gets_only_jobs_that_end_before_it_closes(site, maui):
    opens, closes = (time.strftime("%H:%M", time.gmtime(time.time() + hours * 3600)) for hours in (-1, 1))
    available = f"{{hours: ['{opens}-{closes}'], timezone: UTC, action: kill}}"
    desk = f"{{names: desk, transport: local, cpus: 2, available: {available}}}"
    site.up(settings=SETTINGS + f"nodes: [{{names: n0, transport: local, cpus: 1}}, {desk}]\n")
    first, second = site.shell("sleep 600", time="90"), site.shell("sleep 600", time="90")
    maui.start()
    assert nodes_of(site, first) == {"n0": 1}
    assert site.ended(site.shell("true", processors=2))["task_nodes"] == ["desk", "desk"]
    assert site.job(second)["state"] == "queued"


def test_arrays_keep_their_cap_and_dependencies_their_order(site, maui):
    site.up(settings=SETTINGS + NODES)
    array = site.shell(WAIT_FOR_GO, "--array", "1-4%2")
    after = site.shell("echo after", "--depend", f"afterok:{array}")
    never = site.shell("true", "--depend", f"afternotok:{array}")
    tasks = {f"{array}_{task}": "Running" if task <= 2 else "Hold" for task in range(1, 5)}
    maui.start().shows(tasks | {after: "Hold", never: "Hold"})
    assert [site.job(task)["state"] for task in tasks] == ["running", "running", "queued", "queued"]
    (site.work / "go").touch()
    assert site.output(after) == "after\n"
    assert site.job(after)["started_at"] >= max(site.job(task)["ended_at"] for task in tasks)
    assert site.ended(never)["started_at"] is None
    maui.shows({})


def test_a_released_job_gets_its_place_back(site, maui):
    site.up(settings=SETTINGS + NODES)
    site.shell("sleep 600", processors=8)
    jobs = [site.shell("true", processors=processors) for processors in (1, 8, 3, 2, 7)]
    maui.start()
    until(lambda: maui.idle_order() == jobs, "arrival order")
    site.run("cmalter", jobs[1], "--hold")
    until(lambda: jobs[1] not in maui.idle_order(), "the hold")
    site.run("cmalter", jobs[1], "--release")
    until(lambda: maui.idle_order() == jobs, "arrival order again")


def test_maui_lists_and_starts_jobs_in_batchviews_order_also_after_it_changes(sandbox, site, maui):
    def settings(first_priority):
        queues = {f"q{number}": {"priority": number} for number in range(1, 20)} | {"q0": {"priority": first_priority}}
        return SETTINGS + TWO_PROCESSORS + f"order: bps\nqueues: {queues}\n"

    def order():
        return [job["id"] for job in site.json("raccoon", "batchview")["jobs"]]

    site.up(settings=settings(0))
    blocker = site.shell("sleep 600", processors=2)
    maui.start().shows({blocker: "Running"})
    # More queues than Maui has classes.
    for number, user in zip([0, *range(3, 18), 0], itertools.cycle(["ann", "ann", "ben"])):
        site.run(*sandbox.as_user(user), "cmsubmit", "-p", 1 + number % 2, "-t", 5, "-c", f"q{number}", "true")
    before = order()
    assert before != sorted(before, key=int)
    until(lambda: maui.idle_order() == before, "showq -i to agree")
    site.configure(settings(100))
    site.run("raccoon", "reload")
    after = order()
    assert after[2:] == before[:-2]
    until(lambda: maui.idle_order() == after, "showq -i to agree again")

    # With equal sizes there is no backfill, so the order of the starts is the order itself.
    site.run("cmalter", *after, "-p", 2)
    after = order()
    end(site, blocker)
    assert sorted(after, key=lambda job_id: site.ended(job_id)["started_at"]) == after


def test_one_users_thousands_of_jobs_do_not_hide_anothers_one(sandbox, site, maui):
    site.up(settings=SETTINGS + TWO_PROCESSORS + "order: fairshare\n")
    array = site.run(*sandbox.as_user("ann"), "cmsubmit", "-p", 1, "-t", 5, "--array", "1-5000", "sleep", 600).stdout
    maui.start()
    site.reaches(f"{array.strip()}_2", "running")
    bens = site.run(*sandbox.as_user("ben"), "cmsubmit", "-p", 1, "-t", 5, "sleep", 600).stdout.strip()
    end(site, f"{array.strip()}_1")
    site.reaches(bens, "running")
    assert site.job(f"{array.strip()}_3")["state"] == "queued"


@pytest.mark.parametrize("how", ["suspend", "requeue"])
def test_a_higher_queue_displaces_a_standby_job_which_goes_on_afterwards(site, maui, how):
    queues = f"queues: {{batch: {{preempts: {{standby: {how}}}}}, standby: {{role: standby}}}}\n"
    site.up(settings=SETTINGS + TWO_PROCESSORS + queues)
    standby = site.shell("sleep 600", "-c", "standby", "--rerun", processors=2)
    maui.start().shows({standby: "Running"})
    urgent = site.shell(WAIT_FOR_GO, processors=2)
    maui.shows({urgent: "Running", standby: "Suspended" if how == "suspend" else "Idle"})
    (site.work / "go").touch()
    maui.shows({standby: "Running"})
    waiting = site.shell("true", "-c", "standby")
    maui.shows({standby: "Running", waiting: "Idle"})
    end(site, standby)
    assert site.ended(waiting)["state"] == "completed"


def test_a_job_that_raccoon_suspended_lends_its_processors_and_is_not_resumed_by_maui(site, maui):
    site.up(settings=SETTINGS + TWO_PROCESSORS)
    paused = site.shell("sleep 600", processors=2)
    maui.start().shows({paused: "Running"})
    site.run("cmalter", paused, "--suspend")
    assert site.output(site.shell("echo meanwhile")) == "meanwhile\n"
    maui.kill()
    maui.start()
    assert site.output(site.shell("echo again")) == "again\n"
    maui.shows({paused: "Suspended"})
    site.run("cmalter", paused, "--resume")
    waiting = site.shell("true")
    maui.shows({paused: "Running", waiting: "Idle"})


def test_facilities_take_turns_under_maui(site, maui):
    policy = "order: bps\nfacilities: {com: 50, csl: 50}\nprojects: {a: {facility: com}, b: {facility: csl}}\n"
    site.up(settings=SETTINGS + TWO_PROCESSORS + policy)
    jobs = [site.shell("true", "-A", project, processors=2) for project in "aaabbb"]
    order = [job["id"] for job in site.json("raccoon", "batchview")["jobs"]]
    assert order != jobs
    maui.start()
    assert sorted(jobs, key=lambda job_id: site.ended(job_id)["started_at"]) == order


def test_a_limit_of_six_jobs_lets_exactly_six_run(site, maui):
    site.up(settings=SETTINGS + "nodes: [{names: n0, transport: local, cpus: 10}]\nper_user: {max_running_jobs: 6}\n")
    jobs = [site.shell("sleep 600") for _ in range(10)]
    maui.start().shows(dict.fromkeys(jobs[:6], "Running") | dict.fromkeys(jobs[6:], "Hold"))
