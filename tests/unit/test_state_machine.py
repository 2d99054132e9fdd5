"""Any order of events keeps a job's record sound, and the store gives it back unchanged."""

import pathlib
import tempfile

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from raccoon.daemon.ledger import Ledger
from raccoon.model import transitions
from raccoon.model.errors import Fault, RaccoonError
from raccoon.model.job import NO_TASK, Job, Owner, Share, Usage
from raccoon.model.reason import Code, Reason
from raccoon.model.request import JobRequest, Payload
from raccoon.model.states import ACTIVE, FINAL, WAITING, State
from raccoon.store import database, jobs, submissions

WHY = Reason(Code.CANCELLED, "why", "ann")


class OneJob(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = tempfile.TemporaryDirectory()
        db = database.open_for_writing(pathlib.Path(self.folder.name, "db"))
        db.execute("PRAGMA synchronous = OFF")
        self.ledger, self.now, self.cancelled = Ledger(db), 1000.0, False
        owner, request = Owner(1, "u", 1, "g"), JobRequest(processors=1, wall_seconds=60, rerun=True)
        with self.ledger.change() as change:
            number = submissions.add(db, owner, request, Payload(("true",), {}), self.now, None)
            self.job = Job(str(number), number, NO_TASK, owner, request, self.now)
            change.add([self.job])

    def teardown(self):
        self.ledger.db.close()
        self.folder.cleanup()

    def apply(self, transition, *arguments):
        self.now += 1
        try:
            after = transition(self.job, *arguments)
        except RaccoonError as error:
            assert error.code is Fault.WRONG_STATE
            return False
        assert self.job.state not in FINAL, "a finished job changed"
        assert after.attempt == self.job.attempt + (self.job.state is State.QUEUED and after.state is State.STARTING)
        self.ledger.put(after)  # which checks the move against the table
        self.job = after
        return True

    @rule(holder=st.sampled_from(["user", "admin", "system"]))
    def hold_or_release(self, holder):
        if self.job.state is State.QUEUED:
            self.apply(transitions.hold, holder, WHY)
        else:
            self.apply(transitions.release)

    @rule()
    def start(self):
        if self.apply(transitions.start, (Share("n0", 1),), self.now):
            assert not self.cancelled, "a cancelled job started"

    @rule()
    def begin(self):
        self.apply(transitions.begin, self.now)

    @rule()
    def suspend(self):
        self.apply(transitions.suspend, "admin", WHY, self.now)

    @rule()
    def resume(self):
        self.apply(transitions.resume, self.now)

    @rule(outcome=st.sampled_from([State.CANCELLED, State.QUEUED, State.HELD]))
    def stop(self, outcome):
        if self.job.state in ACTIVE and self.apply(transitions.stop, outcome, WHY, self.now):
            self.cancelled |= outcome is State.CANCELLED

    @rule()
    def node_fails(self):
        if self.job.state in ACTIVE:
            self.apply(transitions.fault, State.FAILED, WHY, self.now)

    @rule(outcome=st.sampled_from([None, State.COMPLETED, State.FAILED, State.TIMEOUT, State.LOST]))
    def end(self, outcome):
        self.apply(transitions.end, outcome, WHY, self.now)

    @rule()
    def finish(self):
        self.apply(transitions.finish, Usage(1.0, 1))

    @invariant()
    def the_record_is_sound(self):
        job = self.job
        assert not (job.state in WAITING and (job.shares or job.outcome or job.started_at))
        assert job.state not in ACTIVE or job.shares
        assert (job.ended_at is not None) == (job.state in FINAL or job.state is State.CLEANUP)
        assert (job.suspended_at is not None) == (job.state is State.SUSPENDED)
        assert bool(job.hold) == (job.state is State.HELD)
        assert 0 <= job.elapsed_seconds(self.now) <= self.now - job.submitted_at

    @invariant()
    def memory_and_disk_agree(self):
        assert list(jobs.named(self.ledger.db, self.job.number, NO_TASK)) == [self.job]
        restarted = Ledger(self.ledger.db)
        assert (restarted.waiting, restarted.active) == (self.ledger.waiting, self.ledger.active)


TestOneJob = OneJob.TestCase
TestOneJob.settings = settings(max_examples=100, stateful_step_count=30)
