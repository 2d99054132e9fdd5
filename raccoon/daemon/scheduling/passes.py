"""Running scheduling passes when they can do some good. Belongs to the wiki thread.

Under Maui they run too, more rarely, but only to find why jobs wait and to carry out the site's preemption.
"""

import time

from raccoon.daemon.core import Core
from raccoon.daemon.paced import Paced
from raccoon.daemon.scheduling.gate import Gate
from raccoon.daemon.worker import Timer
from raccoon.model.reason import Code, Reason
from raccoon.sched.planner import Decisions
from raccoon.sched.profile import NEVER

FOR_MAUI = Reason(Code.MAUI, "waits for Maui to start it")
# Timers run on the monotonic clock, and start times on the wall clock, which may be set meanwhile.
_LONGEST_SLEEP_SECONDS = 30.0


class Passes:
    def __init__(self, core: Core, gate: Gate) -> None:
        self._core, self._gate = core, gate
        self._is_builtin = core.settings.scheduler == "builtin"
        self._pass = Paced(core.wiki, self._run_pass, *((1, 0) if self._is_builtin else (20, 0.2)))
        self._alarm: Timer | None = None
        self._alarm_at = NEVER
        gate.on_opportunity.append(self._pass.request)
        self._pass.request()

    def _run_pass(self) -> None:
        scheduler, now = self._gate.scheduler, time.time()
        decisions = scheduler.decide(now)
        try:
            self._gate.carry_out(decisions if self._is_builtin else self._leave_to_maui(decisions), now)
        except Exception:
            scheduler.reconsider()
            raise
        # Under Maui the jobs that could start are still there, and another pass would stop at the same place.
        if scheduler.has_more_to_judge and (self._is_builtin or not decisions.starts):
            self._pass.request()
        self._gate.outlook.outdate()
        self._set_alarm(scheduler.wake_at)

    def _leave_to_maui(self, decisions: Decisions) -> Decisions:
        """A job starts here only in the place of suspended ones, which Maui would otherwise resume or replace."""
        for start in decisions.starts:
            self._gate.scheduler.backlog.cohort_of[start.job.id].reason = FOR_MAUI
        preemptors = {preemption.by.id for preemption in decisions.preemptions}
        return decisions._replace(starts=[start for start in decisions.starts if start.job.id in preemptors])

    def _set_alarm(self, moment: float) -> None:
        if moment == self._alarm_at:
            return
        if self._alarm:
            self._alarm.cancel()
        self._alarm_at = moment
        if moment != NEVER:
            self._alarm = self._core.wiki.later(min(moment - time.time(), _LONGEST_SLEEP_SECONDS), self._ring)

    def _ring(self) -> None:
        self._alarm_at = NEVER
        self._pass.request()
