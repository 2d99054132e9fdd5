"""Commands and jobs that share connections or a node must not be taken for each other."""

import sys

from tests.cluster.test_workstations import Workstation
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


def test_a_suspended_job_that_is_cancelled_gets_to_act_on_term(lab, ann):
    workstation = Workstation(lab, "stop")
    program = 'trap "echo saved on $RACCOON_NODE; exit" TERM; sleep 600 & wait'
    job_id = ann.submit("-l", "nodes=n0+n1", "-t", "5", "bpsh", "sh", "-c", program)
    until(lambda: workstation.programs("n0") and workstation.programs("n1"), "the job's programs")
    workstation.owner_returns()
    ann.reaches(job_id, "suspended")
    until(lambda: workstation.programs("n0")[0].status() == "stopped", "the other node to stop too")
    ann.run("cmcancel", job_id)
    assert ann.ended(job_id)["state"] == "cancelled"
    assert sorted((ann.work / f"bpsh.o{job_id}").read_text().splitlines()) == ["saved on n0", "saved on n1"]
