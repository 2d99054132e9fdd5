"""Judging a crash campaign by what its users were told, what its jobs wrote themselves, and when its faults struck."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from tools.crash.evidence import Evidence, Form, Kind, Mail, Submission
from tools.crash.excuses import Excuses, Span

_FINAL_STATES = ("completed", "failed", "cancelled", "timeout", "lost")
_OUTSIDE_CAUSES = ("node_down", "node_restarted", "lease_expired", "shepherd_lost")
_STEP_FAILED = 255
# Between the mailer's taking a message and the courier's receipt for it, on a busy machine.
_RECEIPT_SECONDS = 2


class Finding(NamedTuple):
    text: str
    key: str | None = None  # of the submission that it is about


def findings(evidence: Evidence) -> Iterator[Finding]:
    """Yield whatever was lost, doubled, stuck or false."""
    yield from map(Finding, _about_the_cluster(evidence))
    yield from _about_ids(evidence)
    excuses = Excuses(evidence.faults, evidence.node_timeout_seconds)
    jobs = {job["name"]: job for job in evidence.jobs}
    mails = defaultdict(list)
    for mail in evidence.mails:
        mails[mail.job_id].append(mail)
    for submission in evidence.submissions:
        key, job = submission.key, jobs.get(submission.key)
        if submission.job_id and (job is None or job["id"] != submission.job_id):
            yield Finding(f"acknowledged job {submission.job_id} is not known", key)
        elif job is not None:
            check = _JobCheck(evidence, excuses, submission, job)
            yield from (Finding(f"job {job['id']} {text}", key) for text in check.findings(mails[job["id"]]))
        elif evidence.runs.get(key):
            yield Finding(f"submission {key} ran, but is not known", key)


def _about_ids(evidence: Evidence) -> Iterator[Finding]:
    for job_id, count in Counter(submission.job_id for submission in evidence.submissions).items():
        if job_id and count > 1:
            yield Finding(f"id {job_id} was given out {count} times")
    for key, count in Counter(job["name"] for job in evidence.jobs).items():
        if count > 1:
            yield Finding(f"submission {key} became {count} jobs", key)


def _about_the_cluster(evidence: Evidence) -> Iterator[str]:
    for node in evidence.nodes:
        if node["cpus_used"]:
            yield f"{node['cpus_used']} processors are still allocated on {node['name']}"
        if node["state"] != "up":
            yield f"node {node['name']} is {node['state']}: {node['reason']}"
    if evidence.health_complaint:
        yield f"raccoon status is not healthy:\n{evidence.health_complaint}"
    yield from evidence.leftovers
    yield from evidence.mishaps
    errors = {f"{key}.err": text for key, text in evidence.stderr.items()}
    for name, text in (evidence.logs | errors).items():
        if "Traceback" in text:
            yield f"{name} has a traceback:\n{text[text.index('Traceback') :][:2000]}"


class _JobCheck:
    def __init__(self, evidence: Evidence, excuses: Excuses, submission: Submission, job: dict[str, Any]) -> None:
        self._evidence, self._excuses, self._submission, self._job = evidence, excuses, submission, job
        self._runs = evidence.runs.get(submission.key, [])
        self._stdout = evidence.stdout.get(submission.key, "")
        self._starts = [event["at"] for event in job["events"] if event["event"] == "starting"]
        self._ended_at = max(event["at"] for event in job["events"])
        self._last_attempt = self._attempt_at(self._ended_at)
        self._last_hosts = self._hosts(job["task_nodes"])

    def findings(self, mails: list[Mail]) -> Iterator[str]:
        job = self._job
        yield from self._about_runs()
        if job["state"] not in _FINAL_STATES:
            yield f"never ended: it is {job['state']}"
            return
        ending = f"is {job['state']} (exit code {job['exit_code']})"
        yield from (f"{ending}, but {text}" for text in self._about_result())
        yield from self._about_late_processes()
        yield from self._about_mails(mails)

    def _hosts(self, nodes: list[str]) -> set[str]:
        return {*nodes, "master"} if self._submission.starts_on_master else set(nodes)

    def _attempt_at(self, moment: float) -> Span:
        """Return when the attempt was active that was the latest at this moment."""
        began_at = max((start for start in self._starts if start <= moment), default=self._job["submitted_at"])
        return Span(began_at, min((start for start in self._starts if start > moment), default=self._ended_at))

    def _about_runs(self) -> Iterator[str]:
        for run in self._runs:
            if run.job_id != self._job["id"]:
                yield f"ran under another id, {run.job_id}"
            if (run.host == "master") != (self._submission.form is Form.BARE):
                yield f"ran on the wrong host, {run.host}"
            if len(run.step_hosts) > len(set(run.step_hosts)):
                yield f"ran a step twice: on {', '.join(run.step_hosts)}"
        if len(self._runs) > 1 and not self._submission.rerun:
            yield f"ran {len(self._runs)} times"
            return
        for earlier, later in itertools.pairwise(self._runs):
            if earlier.last_seen_at > later.began_at:
                yield f"ran twice at once: {earlier.id} was alive after {later.id} began"
            attempt = self._attempt_at(earlier.began_at)
            if not self._excuses.cover(self._job["id"], self._hosts(earlier.nodes), attempt, has_begun=True):
                yield f"ran again, but no fault excuses the end of {earlier.id}"

    def _about_result(self) -> Iterator[str]:
        job, submission = self._job, self._submission
        last = self._runs[-1] if self._runs else None
        has_ended = last is not None and last.has_ended
        is_own_status = has_ended and job["exit_code"] == submission.exit_code
        code = job["reason_code"]
        has_failed_step = submission.form is Form.BPSH or (last is not None and last.step_status is not None)
        blames_step = code == "exit_status" and job["exit_code"] == _STEP_FAILED and has_failed_step
        if job["state"] == "cancelled":
            if not submission.cancelled:
                yield "nobody cancelled it"
            yield from self._about_partial_output()
        elif job["state"] in ("lost", "failed") and (code in _OUTSIDE_CAUSES or (blames_step and not is_own_status)):
            has_begun = last is not None and last.began_at >= self._last_attempt.began_at
            if not self._excuses.cover(job["id"], self._last_hosts, self._last_attempt, has_begun):
                yield "no fault excuses that"
            yield from self._about_partial_output()
        elif not has_ended:
            yield "it never reached its end"
        elif not is_own_status or job["state"] != ("failed" if submission.exit_code else "completed"):
            yield f"it exited with {submission.exit_code}"
        elif submission.exit_code and code != "exit_status":
            yield f"its reason code is {code}"
        else:
            yield from self._about_whole_run()

    def _whole_output(self) -> str:
        run, submission = self._runs[-1], self._submission
        steps = [f"step {run.id}"] * len(run.nodes) if submission.has_steps else []
        lines = [f"first {run.id}", *steps, *range(1, submission.lines + 1), f"last {run.id}"]
        return "".join(f"{line}\n" for line in lines)

    def _about_whole_run(self) -> Iterator[str]:
        run, whole = self._runs[-1], self._whole_output()
        if set(run.nodes) != set(self._job["task_nodes"]):
            yield f"it ran on other nodes: {', '.join(run.nodes)}"
        if self._submission.has_steps and set(run.step_hosts) != set(run.nodes):
            yield f"its steps ran on other nodes: {', '.join(run.step_hosts)}"
        # Each run adds to the output of those before it.
        if not (self._stdout.endswith(whole) if len(self._runs) > 1 else self._stdout == whole):
            yield f"its output is not whole: {len(self._stdout)} characters for {len(whole)}"
        if f"errors {run.id}\n" not in self._evidence.stderr.get(self._submission.key, ""):
            yield "its error output is not whole"

    def _about_partial_output(self) -> Iterator[str]:
        if len(self._runs) == 1 and not self._whole_output().startswith(self._stdout):
            # Steps that outlive a lost one still print, so only the first line is certain then.
            first_line = f"first {self._runs[0].id}\n"
            if not (self._submission.has_steps and self._stdout.startswith(first_line)):
                yield "its output is not what it printed"

    def _about_late_processes(self) -> Iterator[str]:
        late_seconds = max((run.last_seen_at for run in self._runs), default=0) - self._ended_at
        # The master cannot end processes where it cannot reach.
        hosts = {"master", *self._last_hosts, *(node for run in self._runs for node in run.nodes)}
        if late_seconds > 0 and not self._excuses.was_a_host_absent(hosts, self._last_attempt):
            yield f"still had a process {late_seconds:.1f} s after its end"

    def _about_mails(self, mails: list[Mail]) -> Iterator[str]:
        repeats = itertools.pairwise(mails)
        if not mails or not all(self._may_be_repeated(*pair) for pair in repeats):
            yield f"got {len(mails)} mails"
        for state in {mail.state for mail in mails} - {self._job["state"]}:
            yield f"is {self._job['state']}, but its mail says {state}"

    def _may_be_repeated(self, mail: Mail, repeat: Mail) -> bool:
        """Whether the courier may have died with the master's power between the mailer's taking it and the receipt."""
        unreceipted = Span(mail.delivered_at, mail.delivered_at + _RECEIPT_SECONDS)
        return mail.message_id == repeat.message_id and any(
            fault.kind is Kind.MASTER_REBOOT and unreceipted.overlaps(fault) and fault.began_at < repeat.delivered_at
            for fault in self._evidence.faults
        )
