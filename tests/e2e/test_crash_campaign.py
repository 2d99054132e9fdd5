"""A short crash campaign, and proof that its checker sees each kind of fault."""

import copy

import pytest

from tools.crash.campaign import Campaign
from tools.crash.check import faults


@pytest.fixture(scope="module")
def evidence(tmp_path_factory):
    folder = tmp_path_factory.mktemp("campaign")
    evidence = Campaign(folder, seed=7).run(kills=30)
    assert "Traceback" not in (folder / "daemon.log").read_text()
    return evidence


def test_thirty_kills_lose_nothing(evidence):
    assert list(faults(evidence)) == []
    assert {"completed", "failed"} <= {job["state"] for job in evidence.jobs}


TAMPERINGS = {
    "is not known": lambda e, job: e.jobs.remove(job),
    "ran 2 times": lambda e, job: e.starts[job["name"]].append(job["id"]),
    "became 2 jobs": lambda e, job: e.jobs.append(job | {"id": "0"}),
    "given out 2 times": lambda e, job: setattr(e.submissions[0], "job_id", e.submissions[1].job_id),
    "it exited with 0": lambda e, job: job.update(state="failed", exit_code=1),
    "never reached its end": lambda e, job: e.finishes.remove(job["name"]),
    "got 2 mails": lambda e, job: e.mails.append(job["id"]),
    "got 0 mails": lambda e, job: e.mails.remove(job["id"]),
    "shepherds were killed": lambda e, job: (job.update(state="lost"), setattr(e, "shepherds_killed", 0)),
    "still allocated": lambda e, job: setattr(e, "cpus_used", 1),
    "a process is left": lambda e, job: e.processes_left.append("sleep"),
}


@pytest.mark.parametrize("finding", TAMPERINGS)
def test_the_checker_can_fail(evidence, finding):
    tampered = copy.deepcopy(evidence)
    TAMPERINGS[finding](tampered, next(job for job in tampered.jobs if job["state"] == "completed"))
    assert any(finding in fault for fault in faults(tampered))
