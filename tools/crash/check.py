"""Judging a crash campaign by what its clients were told, and by what its jobs wrote themselves."""

import dataclasses
from collections import Counter
from collections.abc import Iterator
from typing import Any


@dataclasses.dataclass
class Submission:
    key: str  # the job's name, and the name of the files that it writes
    exit_code: int
    job_id: str | None = None  # None if it was never acknowledged
    cancelled: bool = False  # a cancel was sent


@dataclasses.dataclass
class Evidence:
    submissions: list[Submission]
    jobs: list[dict[str, Any]]  # as the daemon lists them at the end
    starts: dict[str, list[str]]  # by key: the job id that each run saw
    finishes: set[str]  # keys of the jobs that reached their last line
    mails: list[str]  # the job id in each message
    shepherds_killed: int
    cpus_used: int
    processes_left: list[str]
    spool_left: list[str]


def faults(evidence: Evidence) -> Iterator[str]:
    by_id = {job["id"]: job for job in evidence.jobs}
    acknowledged = [submission for submission in evidence.submissions if submission.job_id]
    for job_id, count in Counter(submission.job_id for submission in acknowledged).items():
        if count > 1:
            yield f"id {job_id} was given out {count} times"
    for key, count in Counter(job["name"] for job in evidence.jobs).items():
        if count > 1:
            yield f"submission {key} became {count} jobs"
    for key, runs in evidence.starts.items():
        if len(runs) > 1:
            yield f"submission {key} ran {len(runs)} times"
    mails = Counter(evidence.mails)
    for submission in acknowledged:
        job = by_id.get(submission.job_id)
        if job is None or job["name"] != submission.key:
            yield f"acknowledged job {submission.job_id} is not known"
            continue
        if fault := _untrue_result(submission, job, evidence):
            yield f"job {job['id']} is {job['state']} (exit code {job['exit_code']}), but {fault}"
        if mails[job["id"]] > 1 or (job["id"] not in mails and job["state"] != "cancelled"):
            yield f"job {job['id']} got {mails[job['id']]} mails"
    if (lost := sum(job["state"] == "lost" for job in evidence.jobs)) > evidence.shepherds_killed:
        yield f"{lost} jobs are lost, but only {evidence.shepherds_killed} shepherds were killed"
    if evidence.cpus_used:
        yield f"{evidence.cpus_used} processors are still allocated"
    yield from (f"a process is left: {process}" for process in evidence.processes_left)
    yield from (f"a spool folder is left: {name}" for name in evidence.spool_left)


def _untrue_result(submission: Submission, job: dict[str, Any], evidence: Evidence) -> str | None:
    if evidence.starts.get(submission.key, [job["id"]])[0] != job["id"]:
        return "it ran under another id"
    if job["state"] == "lost":
        return None
    if job["state"] == "cancelled":
        return None if submission.cancelled else "nobody cancelled it"
    if submission.key not in evidence.finishes:
        return "it never reached its end"
    if (job["state"], job["exit_code"]) != ("failed" if submission.exit_code else "completed", submission.exit_code):
        return f"it exited with {submission.exit_code}"
    return None
