"""Which changes of a job are worth a message. It is written to the outbox in the transaction that makes the change."""

from collections.abc import Collection, Sequence

from raccoon.daemon.ledger import Change, Update
from raccoon.daemon.mail import wording
from raccoon.model.job import NO_TASK, Job
from raccoon.model.states import ACTIVE, FINAL, WAITING, State
from raccoon.store import jobs, outbox

_TASKS_LISTED = 10


def write_notices(cluster: str, change: Change, updates: Sequence[Update]) -> None:
    arrays_with_an_ending: dict[int, Job] = {}
    for before, job, _ in updates:
        if before is None or before.state is job.state or not job.request.mail_events:
            continue
        if job.state in FINAL:
            if job.task != NO_TASK:
                arrays_with_an_ending[job.number] = job
            elif _wants_ending(job, {job.state}):
                _post(change, job, wording.about_job(cluster, job, "end"))
            continue
        if before.state in FINAL:
            outbox.unmark_array(change.db, job.number, "end")
        event = _event(before.state, job.state)
        if event in job.request.mail_events and (
            job.task == NO_TASK or outbox.mark_array(change.db, job.number, event)
        ):
            _post(change, job, wording.about_job(cluster, job, event))
    for job in arrays_with_an_ending.values():
        _summarise_if_over(cluster, change, job)


def _event(before: State, after: State) -> str:
    if before is State.STARTING and after is State.RUNNING:
        return "begin"
    if after is State.SUSPENDED:
        return "suspend"
    return "requeue" if before in ACTIVE and after in WAITING else ""


def _wants_ending(job: Job, results: Collection[State]) -> bool:
    events = job.request.mail_events
    return "end" in events or ("abort" in events and any(result is not State.COMPLETED for result in results))


def _summarise_if_over(cluster: str, change: Change, last: Job) -> None:
    db, number = change.db, last.number
    if outbox.array_is_over(db, number) and outbox.mark_array(db, number, "end"):
        counts = jobs.count_states(db, number)
        if _wants_ending(last, counts):
            unsuccessful = outbox.unsuccessful_tasks(db, number, _TASKS_LISTED)
            _post(change, last, wording.about_array(cluster, last, counts, outbox.array_span(db, number), unsuccessful))


def _post(change: Change, job: Job, text: wording.Text) -> None:
    recipients = dict.fromkeys(job.request.mail_to.split(",")) if job.request.mail_to else [job.owner.user]
    outbox.add(change.db, recipients, text.subject, text.body, change.now)
