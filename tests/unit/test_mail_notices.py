"""Events that need a second user or a node's fault, driven through the ledger."""

import functools

import pytest

from raccoon.daemon.ledger import Ledger
from raccoon.daemon.mail.notices import write_notices
from raccoon.model import transitions
from raccoon.model.job import NO_TASK, Job, Owner, Share, Usage, format_id
from raccoon.model.reason import Code, Reason
from raccoon.model.request import Array, JobRequest, Payload
from raccoon.model.states import State
from raccoon.store import database, outbox, submissions


@pytest.fixture
def ledger(tmp_path):
    ledger = Ledger(database.open_for_writing(tmp_path / "raccoon.db"))
    ledger.before_commit.append(functools.partial(write_notices, "lab"))
    yield ledger
    ledger.db.close()


def submit(ledger, events, tasks):
    owner, array = Owner(1000, "ann", 1000, "ann"), Array(((1, tasks, 1),)) if tasks else None
    request = JobRequest(1, 60, name="fold", mail_events=events, array=array, rerun=True)
    with ledger.change() as change:
        number = submissions.add(change.db, owner, request, Payload(("true",), {}), 0, None)
        indices = array.indices() if array else [NO_TASK]
        change.add([Job(format_id(number, task), number, task, owner, request, 0) for task in indices])


def happenings(ledger):
    return [letter.subject.partition(") ")[2] for letter in outbox.due(ledger.db, 0, 100)]


def move_each(ledger, transition, *arguments):
    for job in ledger.find("1"):
        ledger.put(transition(job, *arguments))


@pytest.mark.parametrize(("tasks", "times"), [(0, 2), (3, 1)])
def test_suspensions_and_requeues_are_mailed_each_time_for_a_job_and_once_for_an_array(ledger, tasks, times):
    submit(ledger, ("suspend", "requeue"), tasks)
    for _ in range(2):
        move_each(ledger, transitions.start, (Share("n0", 1),), 0)
        move_each(ledger, transitions.begin, 0)
        move_each(ledger, transitions.suspend, "owner", Reason(Code.NODE_OWNER, "the owner is back"), 0)
        move_each(ledger, transitions.end, State.LOST, Reason(Code.NODE_DOWN, "its node went down"), 0)
        move_each(ledger, transitions.finish, Usage())
    assert happenings(ledger) == ["was suspended", "was requeued"] * times


@pytest.mark.parametrize("tasks", [0, 3])
def test_an_administrators_hold_is_mailed_and_the_users_own_is_not(ledger, tasks):
    submit(ledger, ("begin",), tasks)
    for holder in ("user", "admin"):
        with ledger.change() as change:
            for job in ledger.find("1"):
                change.put(transitions.hold(job, holder, Reason(Code.HELD, f"held by {holder}", holder)), "held")
    [letter] = outbox.due(ledger.db, 0, 100)
    assert letter.subject.endswith("was held") and "held by admin" in letter.body


def test_an_array_that_is_run_again_is_summarised_again(ledger):
    submit(ledger, ("end",), 3)
    move_each(ledger, transitions.stop, State.CANCELLED, Reason(Code.CANCELLED, "cancelled"), 0)
    move_each(ledger, transitions.rerun, Reason(Code.REQUEUED, "again"))
    move_each(ledger, transitions.stop, State.FAILED, Reason(Code.OTHER, "failed"), 0)
    assert happenings(ledger) == ["ended: 3 cancelled", "ended: 3 failed"]


def test_a_job_that_was_moved_is_reported_in_the_queue_that_it_ended_in(ledger):
    submit(ledger, ("end",), 0)
    move_each(ledger, lambda job: job._replace(request=job.request._replace(queue="batch", moved_to="standby")))
    move_each(ledger, transitions.stop, State.CANCELLED, Reason(Code.CANCELLED, "cancelled"), 0)
    [letter] = outbox.due(ledger.db, 0, 100)
    assert "Queue: standby" in " ".join(letter.body.split())
