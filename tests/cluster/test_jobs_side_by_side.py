"""Commands and jobs that share connections or a node must not be taken for each other."""

import json
import sys

from raccoon.node.access import LOGINS_BEFORE_PRUNING
from tests.harness import until

STUBBORN_HOG = (
    "import signal, time; signal.signal(15, signal.SIG_IGN); x = b'x' * (150 << 20); print(flush=True); time.sleep(600)"
)


def test_srun_reaches_the_right_nodes_over_the_connections_of_earlier_commands(ann):
    ann.run("raccoon", "shims", ann.work / "bin")
    script = "bpsh -n true; bin/srun -w n2 hostname; bin/srun -w n1 hostname; bpsh -s hostname"
    assert ann.output(ann.shell(script, "-l", "nodes=n0+n1+n2", processors=3)).split() == ["n2", "n1", "n0", "n1", "n2"]


def test_a_job_is_not_charged_for_its_users_other_job_as_that_ends(lab, ann):
    modest = ann.submit("-l", "nodes=n0,mem=100mb", "-t", "5", "bpsh", "tail", "-f", "/dev/null")
    until(lambda: lab.running("tail", "n0"))
    leave_behind = '"$@" > ready & until [ -s ready ]; do sleep 0.1; done'
    words = "bpsh", "sh", "-c", leave_behind, "-", sys.executable, "-c", STUBBORN_HOG
    assert ann.ended(ann.submit("-l", "nodes=n0", "-t", "5", *words))["state"] == "completed"
    ann.run("cmcancel", modest)
    job = ann.ended(modest)
    assert job["state"] == "cancelled"
    assert job["used"]["peak_memory_bytes"] < 100 << 20


def test_what_plain_ssh_starts_ends_with_its_own_job(lab, ann):
    jobs = [
        ann.shell(f"ssh -n n1 'setsid -f {program} >/dev/null 2>&1'; sleep 600", "-l", "nodes=n1")
        for program in ("sleep 600", "tail -f /dev/null")
    ]
    until(lambda: lab.running("sleep", "n1") and lab.running("tail", "n1"), "both programs")
    ann.run("cmcancel", jobs[0])
    ann.ended(jobs[0])
    assert not lab.running("sleep", "n1")
    assert lab.running("tail", "n1")
    ann.run("cmcancel", jobs[1])
    ann.ended(jobs[1])
    assert lab.owned_by("ann") == []


def test_a_node_forgets_logins_that_left_nothing_behind(lab, ann):
    job_id = ann.shell("sleep 600", "-l", "nodes=n1")
    ann.reaches(job_id, "running")
    ann.run("ssh", "n1", "setsid -f tail -f /dev/null >/dev/null 2>&1")
    ann.run("sh", "-ec", f"for i in $(seq {LOGINS_BEFORE_PRUNING + 2}); do ssh n1 true; done")
    (state,) = lab.hosts["n1"].root.glob("run/raccoon/hosts/*/state")
    assert len(json.loads(state.read_text())["logins"]) < LOGINS_BEFORE_PRUNING
    assert lab.running("tail", "n1")
    ann.run("cmcancel", job_id)
    ann.ended(job_id)
    assert lab.owned_by("ann") == []
