"""The node daemon: takes the master's orders, keeps watch, and tells the master what changed."""

import contextlib
import json
import logging
import os
import time
from typing import Any

from twisted.internet.defer import Deferred
from twisted.internet.error import ReactorNotRunning
from twisted.internet.task import LoopingCall

from raccoon import __version__
from raccoon.instance import Instance
from raccoon.model.lease import Phase, Report, Terms
from raccoon.model.node_policy import Availability, NodePolicy
from raccoon.node.control import Connection, ControlServer
from raccoon.node.door import Door
from raccoon.node.hooks import HookRunner
from raccoon.node.keeper import Keeper
from raccoon.node.lease import Lease, clock, replace_file
from raccoon.node.members import Login
from raccoon.node.owner import OwnerWatch
from raccoon.protocol import node_socket
from raccoon.protocol.node_socket import Message
from raccoon.shepherd import records
from raccoon.system import sockets

_TICK_SECONDS = 1.0
# With no limit to enforce, processes are sampled only for their peak memory.
_RELAXED_SAMPLE_SECONDS = 5.0
# How long the local nodes' daemon waits for a master that is due back.
_LINGER_SECONDS = 5.0
log = logging.getLogger(__name__)


class NodeService:
    def __init__(self, reactor: Any, instance: Instance, folder: str, local: bool) -> None:
        self._reactor, self._instance, self._local = reactor, instance, local
        self._state_file = f"{folder}/leases/state"
        self._hooks = HookRunner(reactor, str(instance.home))
        self._keeper = Keeper(reactor, f"{folder}/leases", local, self._hooks)
        self._keeper.on_report = self._on_report
        self._door = Door(self._keeper, local, self._save_state)
        self._owner = OwnerWatch()
        self._settings: Message = {"nodes": [], "administrators": []}
        self._master: Connection | None = None
        self._master_left_at = clock()
        self._status: Message = {}
        self._sampled_at = 0.0
        self._watched: list[tuple[list[str], Availability]] = []
        self._checked: list[str] = []  # the nodes that have a health check
        self._checked_at: dict[str, float] = {}
        questions = {"enter": self._door.enter, "leave": self._door.leave, "admit": self._door.admit}
        self.server = ControlServer({**questions, "hello": self._hello}, self._obey, self._on_close)

    def start(self) -> None:
        with contextlib.suppress(FileNotFoundError), open(self._state_file, "rb") as file:
            state = json.load(file)
            self._keeper.logins = [Login(*login) for login in state["logins"]]
            self._apply(state["settings"])
        self._keeper.recover()
        self._reactor.addSystemEventTrigger("before", "shutdown", self._keeper.flush)
        self._reactor.callWhenRunning(LoopingCall(self._tick).start, _TICK_SECONDS)

    def names(self) -> list[str]:
        return list(self._keeper.policies) or ([] if self._local else [node_socket.host_name()])

    def _hello(self, peer: sockets.Peer, message: Message) -> Message:
        return {"version": __version__, "pid": os.getpid()}

    def _obey(self, connection: Connection, message: Message) -> None:
        if message["op"] == "configure":
            self._configure(connection, message)
        elif connection is not self._master:
            connection.transport.abortConnection()
        elif message["op"] == "grant":
            self._keeper.grant(Terms(**message["terms"]), message["files"])
        elif message["op"] == "amend":
            self._keeper.amend(Terms(**message["terms"]))
        elif message["op"] == "release":
            self._keeper.release(message["id"])
        elif message["op"] == "forget":
            self._keeper.forget(message["id"])
        elif message["op"] == "ping":
            connection.send({"op": "pong"})

    def _configure(self, connection: Connection, message: Message) -> None:
        if self._local and message["version"] != __version__:
            log.info("making way for Raccoon %s", message["version"])
            self._stop()
            return
        # Orders from before a partition may still be on their way through the old connection.
        if self._master is not None and self._master is not connection:
            self._master.transport.abortConnection()
        self._master = None
        self._apply(message["settings"])
        self._save_state()
        self._keeper.keep_only(set(message["keep"]))
        self._watch_owner()
        self._master, self._status = connection, {}
        self._tell_status()
        for lease in self._keeper.leases.values():
            self._on_report(lease.report)

    def _apply(self, settings: Message) -> None:
        self._settings = settings
        self._door.administrators = settings["administrators"]
        ranges = [(names, NodePolicy.from_json(policy)) for names, policy in settings["nodes"]]
        self._keeper.policies = {name: policy for names, policy in ranges for name in names}
        self._watched = [(names, policy.availability) for names, policy in ranges if policy.availability]
        self._checked = [name for name, policy in self._keeper.policies.items() if policy.hooks.health_check]

    def _save_state(self) -> None:
        try:
            replace_file(self._state_file, {"settings": self._settings, "logins": self._keeper.logins})
        except OSError as error:
            log.error("cannot write %s: %s", self._state_file, error.strerror)

    def _on_close(self, connection: Connection) -> None:
        if connection is self._master:
            self._master, self._master_left_at = None, clock()
            self._leave_if_idle()

    def _tell(self, message: Message) -> None:
        if self._master is not None:
            self._master.send(message)

    def _on_report(self, report: Report) -> None:
        if report.phase == Phase.CLEAN:
            self._tell_status()
        self._tell({"op": "report", "report": report._asdict()})

    def _tell_status(self) -> None:
        status = {"op": "status", "claims": self._keeper.claims, "orphans": len(self._keeper.orphans)}
        if status != self._status:
            self._status = status
            self._tell(status)

    def _tick(self) -> None:
        try:
            self._patrol()
            self._watch_owner()
            self._check_health()
            self._leave_if_idle()
        except Exception:
            # The next round may go better, and the leases still have to expire.
            log.exception("a round of checks failed")

    def _patrol(self) -> None:
        if not self._local:
            self._keeper.end_expired()
        is_due = clock() - self._sampled_at >= _RELAXED_SAMPLE_SECONDS
        weighs_jobs = any(a.max_load or a.free_memory_bytes or a.free_swap_bytes for _, a in self._watched)

        def is_measured(lease: Lease) -> bool:
            has_limit = lease.terms.memory_bytes or lease.terms.cpu_seconds
            return bool(not self._local and (has_limit or is_due) and self._keeper.has_processes(lease))

        ready = (lease for lease in self._keeper.leases.values() if lease.report.phase == Phase.READY)
        if due := [lease for lease in ready if weighs_jobs or lease.is_restrained or is_measured(lease)]:
            self._sampled_at = clock() if is_due else self._sampled_at
            self._keeper.patrol(due)

    def _watch_owner(self) -> None:
        if not self._watched and not self._keeper.claims:
            return
        leases = [lease for lease in self._keeper.leases.values() if lease.report.phase != Phase.CLEAN]
        self._owner.sample([availability for _, availability in self._watched], leases)
        claims = [(names, self._owner.claim(availability)) for names, availability in self._watched]
        self._keeper.claims = {name: claim for names, claim in claims if claim for name in names}
        self._tell_status()
        self._keeper.follow_claims()

    def _check_health(self) -> None:
        for name in self._checked if self._master is not None else ():
            if time.monotonic() - self._checked_at.get(name, -float("inf")) >= self._interval(name):
                Deferred.fromCoroutine(self._check(name))

    def _interval(self, name: str) -> float:
        return self._keeper.policies[name].hooks.health_seconds

    async def _check(self, name: str) -> None:
        hooks = self._keeper.policies[name].hooks
        self._checked_at[name] = float("inf")
        fault = await self._hooks.run("health check", hooks.health_check, hooks.timeout_seconds, {"RACCOON_NODE": name})
        self._checked_at[name] = time.monotonic()
        if fault:
            log.warning("%s: %s", name, fault)
            self._tell({"op": "drain", "node": name, "reason": fault})

    def _leave_if_idle(self) -> None:
        """The local nodes' daemon outlives the master only for as long as a job does."""
        if not self._local or self._master is not None:
            return
        is_due_back = os.path.exists(self._instance.up_marker) or not self._status
        if is_due_back and clock() - self._master_left_at < _LINGER_SECONDS:
            return
        if not any(_has_shepherd(lease) for lease in self._keeper.leases.values()):
            self._stop()

    def _stop(self) -> None:
        with contextlib.suppress(ReactorNotRunning):
            self._reactor.stop()


def _has_shepherd(lease: Lease) -> bool:
    try:
        sockets.connect(f"{lease.terms.folder}/{records.CONTROL}", timeout_seconds=0).close()
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return True
