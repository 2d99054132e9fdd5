"""Which changes of a job are worth a message. It is written to the outbox in the transaction that makes the change."""

from collections.abc import Collection, Sequence

from raccoon.daemon.ledger import Change, Update
from raccoon.daemon.mail import wording
from raccoon.model.job import NO_TASK, Job
from raccoon.model.states import ACTIVE, FINAL, WAITING, State
from raccoon.store import arrays, jobs, outbox

_TASKS_LISTED = 10


def write_notices(cluster: str, change: Change, updates: Sequence[Update]) -> None:
    # By job number, so that the tasks of an array share one message.
    endings: dict[int, Job] = {}
    decisions: dict[int, tuple[Job, str]] = {}
    for before, job, event in updates:
        if before is None or not job.request.mail_events:
            continue
        # Nothing else would tell the user of these, so only `-m n` silences them.
        if event == "rejected" or (event == "held" and job.hold == "admin"):
            decisions[job.number] = job, event
        if before.state is job.state:
            continue
        if job.state in FINAL:
            endings[job.number] = job
        elif before.state in FINAL:
            outbox.unmark_array(change.db, job.number, "end")
        elif (step := _step(before.state, job.state)) in job.request.mail_events and (
            job.task == NO_TASK or outbox.mark_array(change.db, job.number, step)
        ):
            _post(change, job, wording.about_job(cluster, job, step))
    for job, event in decisions.values():
        _post(change, job, wording.about_job(cluster, job, event))
    for number, job in endings.items():
        if job.task != NO_TASK:
            _summarise_if_over(cluster, change, job, was_told=number in decisions)
        elif number not in decisions and _wants_ending(job, {job.state}):
            _post(change, job, wording.about_job(cluster, job, "end"))


def _step(before: State, after: State) -> str:
    if before is State.STARTING and after is State.RUNNING:
        return "begin"
    if after is State.SUSPENDED:
        return "suspend"
    return "requeue" if before in ACTIVE and after in WAITING else ""


def _wants_ending(job: Job, results: Collection[State]) -> bool:
    events = job.request.mail_events
    return "end" in events or ("abort" in events and any(result is not State.COMPLETED for result in results))


def _summarise_if_over(cluster: str, change: Change, last: Job, was_told: bool) -> None:
    db, number = change.db, last.number
    if arrays.is_over(db, number) and outbox.mark_array(db, number, "end"):
        counts = jobs.count_states(db, number)
        # A rejection has said it all, unless other tasks ran.
        if _wants_ending(last, counts) and not (was_told and set(counts) == {State.CANCELLED}):
            unsuccessful = arrays.unsuccessful_tasks(db, number, _TASKS_LISTED)
            _post(change, last, wording.about_array(cluster, last, counts, arrays.span(db, number), unsuccessful))


def _post(change: Change, job: Job, text: wording.Text) -> None:
    recipients = dict.fromkeys(job.request.mail_to.split(",")) if job.request.mail_to else [job.owner.user]
    outbox.add(change.db, recipients, text.subject, text.body, change.now)
