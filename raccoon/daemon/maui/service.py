"""Carrying out Maui's requests. Belongs to the wiki thread."""

import time
from collections.abc import Iterator

from raccoon.daemon.core import Core
from raccoon.daemon.maui import shapes
from raccoon.daemon.maui.job_list import JobList
from raccoon.daemon.maui.job_records import MAUI, is_set_aside
from raccoon.daemon.maui.memory import Words
from raccoon.daemon.maui.node_list import NodeList
from raccoon.daemon.maui.server import Answer, Server
from raccoon.daemon.maui.window import Window
from raccoon.daemon.scheduling.gate import Gate
from raccoon.model import transitions
from raccoon.model.errors import Fault, RaccoonError
from raccoon.model.job import Job, Owner
from raccoon.model.reason import Code, Reason
from raccoon.model.request import JobRequest
from raccoon.model.states import FINAL, WAITING, State
from raccoon.model.units import format_duration
from raccoon.wiki import limits, replies
from raccoon.wiki.requests import Action, Query


class Service:
    def __init__(self, core: Core, gate: Gate) -> None:
        self._core, self._ledger, self._gate = core, core.ledger, gate
        words = Words(core.ledger.db)
        self._nodes, self._jobs = NodeList(core, words), JobList(core, words)
        self._window = Window(core, gate)
        self._placements: dict[str, tuple[str, ...]] = {}
        core.rules.request_checks.append(self._mangled)
        core.listeners.listen("wiki", core.settings.wiki.listen, Server(core, self.answer))

    def _mangled(self, owner: Owner, request: JobRequest) -> Iterator[str]:
        roster = self._nodes.roster
        return shapes.faults(request, roster.longest_name, roster.cpus_by_size)

    def answer(self, request: Query | Action) -> Answer:
        now = time.time()
        if isinstance(request, Action):
            self._act(request, now)
            return Answer(replies.DONE)
        answer = (self._nodes.answer if request.command == "GETNODES" else self._list_jobs)(request, now)
        if len(answer.payload) > limits.REPLY_BYTES:
            raise RaccoonError(f"the reply is over the limit of {limits.REPLY_BYTES} bytes", Fault.OVER_LIMIT)
        return answer

    def _list_jobs(self, query: Query, now: float) -> Answer:
        self._gate.polled_at = time.monotonic()
        showings = self._window.showings(self._nodes.roster)
        self._placements = {showing.job.id: showing.task_nodes for showing in showings if showing.task_nodes}
        return self._jobs.answer(query, showings, self._nodes.roster, now)

    def _act(self, action: Action, now: float) -> None:
        self._jobs.named_by_maui(action.job_id)
        job = self._ledger.jobs.get(action.job_id)
        if job is None:
            # What was wanted is so. A refusal would also block Maui's starts for the rest of its iteration.
            if action.command == "CANCELJOB" and self._ledger.first(action.job_id).id == action.job_id:
                return
            raise RaccoonError(f"job {action.job_id} is not waiting or running", Fault.NOT_FOUND)
        if action.command == "STARTJOB":
            self._start(job, self._nodes.roster.own_names(action.task_nodes))
        elif action.command == "CANCELJOB":
            self._cancel(job, action.overrun, now)
        elif action.command == "SUSPENDJOB":
            self._ledger.put(transitions.suspend(job, MAUI, Reason(Code.SUSPENDED, "suspended by Maui"), now))
        elif is_set_aside(job):
            raise RaccoonError(f"job {job.id} was not suspended by Maui: {job.reason.text}", Fault.WRONG_STATE)
        else:
            self._gate.resume(job)

    def _start(self, job: Job, task_nodes: list[str]) -> None:
        placement = self._placements.get(job.id, ())
        if job.request.exclusive and sorted(task_nodes) == sorted(set(placement)):
            # Whole nodes are named once each, which does not say what each group has on them.
            nodes = list(placement)
        else:
            nodes = shapes.processor_nodes(job.request, task_nodes)
        try:
            if len(set(nodes)) > limits.NODES_PER_JOB:
                raise RaccoonError(f"job {job.id} would be on over {limits.NODES_PER_JOB} nodes", Fault.OVER_LIMIT)
            self._gate.start(job, nodes)
        except RaccoonError as error:
            if error.code is not Fault.STORAGE:
                self._window.refused(job)
            raise

    def _cancel(self, job: Job, overrun: bool, now: float) -> None:
        limit = job.request.wall_seconds
        if not overrun or job.state in WAITING:
            stopped = transitions.stop(
                job, State.CANCELLED, Reason(Code.CANCELLED, "cancelled through Maui", "Maui"), now
            )
        elif (job.suspended_seconds or job.suspended_at) and job.elapsed_seconds(now) < limit:
            # A restarted Maui has forgotten the time that the job spent suspended.
            return
        else:
            reason = Reason(Code.TIME_LIMIT, f"Maui found it over its limit of {format_duration(limit)}")
            stopped = transitions.stop(job, State.TIMEOUT, reason, now)
        self._ledger.put(stopped, "" if stopped.state in FINAL else "stopping")
