"""The node daemon: takes the master's orders, watches the node, and tells the master what changed.

`raccoon.protocol.leases` describes the messages.
"""

import contextlib
import json
import logging
import os
import time
from typing import Any

from twisted.internet.defer import Deferred, DeferredList, DeferredLock
from twisted.internet.error import ReactorNotRunning
from twisted.internet.task import LoopingCall, deferLater

from raccoon import __version__
from raccoon.execution import format1
from raccoon.execution.records import Login
from raccoon.execution.spool import FORMAT, Spool
from raccoon.instance import Instance
from raccoon.model.node_policy import Availability, NodePolicy
from raccoon.model.program import Program
from raccoon.node.access import AccessCheck
from raccoon.node.attempts import Attempts
from raccoon.node.control import Connection, ControlServer
from raccoon.node.directories import JobDirectories
from raccoon.node.hooks import HookRunner
from raccoon.node.launcher import LauncherClient
from raccoon.node.owner import OwnerWatch
from raccoon.node.threads import Threads
from raccoon.protocol import leases, node_socket
from raccoon.protocol.leases import Ending, Grant, Hello, Holding, Orders, Phase, Report
from raccoon.protocol.node_socket import Message
from raccoon.protocol.records import from_json, to_json
from raccoon.system import processes
from raccoon.system.files import replace_file
from raccoon.system.sockets import Peer

_TICK_SECONDS = 1.0
# How long the daemon of the master's host waits for a master that is due back.
_LINGER_SECONDS = 5.0
# How long the answer to a hello waits for the owner to be sampled under the new settings.
_SAMPLE_SECONDS = 2.0
log = logging.getLogger(__name__)


class NodeService:
    def __init__(self, reactor: Any, instance: Instance, folder: str, local: bool) -> None:
        """A `local` daemon is that of the master's host, and also serves the local nodes."""
        self._reactor, self._instance, self._folder, self._local = reactor, instance, folder, local
        home = str(instance.home)
        self._spool = Spool(node_socket.spool(home, local))
        self._threads, self._hooks = Threads(reactor), HookRunner(reactor, home)
        directories = JobDirectories(home, self._threads, self._hooks)
        self._node = "" if local else node_socket.host_name()
        self._attempts = Attempts(reactor, self._spool, self._node, LauncherClient(reactor), directories, self._hooks)
        self._attempts.on_report = self._send_report
        self._access = AccessCheck(self._attempts, self._threads, self._save_state)
        self._owner = OwnerWatch()
        self._sampling = DeferredLock()
        self._settings: Message | None = None
        self._master: Connection | None = None
        self._has_had_master = False
        self._master_left_at = reactor.seconds()
        self._watched: list[tuple[list[str], Availability]] = []
        self._checked: list[str] = []  # the nodes that have a health check
        self._checked_at: dict[str, float] = {}
        questions = {"enter": self._access.enter, "admit": self._access.admit, "hello": self._introduce}
        self.server = ControlServer(questions, self._obey, self._on_close)

    def start(self) -> None:
        self._load_state()
        for record in format1.records_on_node(self._folder, self._node) if self._node else []:
            entry = self._spool.entry(record.lease.id)
            entry.create()
            entry.save(record)
        if self._spool.format != FORMAT:
            self._spool.mark_current()
        # Before any job is taken up, so that one which was stopped for the owner stays so.
        self._attempts.unavailable = self._owner.unavailable_nodes(self._watched, self._spool.entries())
        self._attempts.recover()
        with contextlib.suppress(OSError):
            self._attempts.launcher.start()  # so that the first job need not wait for it
        self._reactor.callWhenRunning(LoopingCall(self._tick).start, _TICK_SECONDS)

    def names(self) -> list[str]:
        return list(self._attempts.policies) or ([self._node] if self._node else [])

    def _load_state(self) -> None:
        try:
            with open(f"{self._folder}/state", "rb") as file:
                state = json.load(file)
        except FileNotFoundError:
            state = format1.state_on_node(self._folder)
        except (OSError, ValueError):
            state = {}
        try:
            if state is not None:
                self._apply(state["settings"])
                if state["boot_id"] == processes.boot_id():
                    self._attempts.logins = from_json(list[Login], state["logins"])
        except (ValueError, LookupError, TypeError):
            log.warning("%s/state is damaged; the master will send its settings again", self._folder)

    def _save_state(self) -> None:
        logins = to_json(self._attempts.logins)
        state = {"format": FORMAT, "boot_id": processes.boot_id(), "settings": self._settings, "logins": logins}
        try:
            replace_file(f"{self._folder}/state", json.dumps(state).encode())
        except OSError as error:
            log.error("cannot write %s/state: %s", self._folder, error.strerror)

    def _apply(self, settings: Message) -> None:
        ranges = [(names, NodePolicy.from_json(policy)) for names, policy in settings["nodes"]]
        self._settings, self._access.administrators = settings, settings["administrators"]
        self._attempts.policies = {name: policy for names, policy in ranges for name in names}
        self._attempts.scratch = settings.get("scratch", "")
        self._watched = [(names, policy.availability) for names, policy in ranges if policy.availability]
        self._checked = [name for name, policy in self._attempts.policies.items() if policy.hooks.health_check]

    async def _introduce(self, peer: Peer, message: Message) -> Message:
        return {"version": __version__, "pid": os.getpid()}

    def _obey(self, connection: Connection, message: Message) -> None:
        if message["op"] == "hello":
            # Orders from before a partition may still be on their way through the old connection.
            if self._master is not None and self._master is not connection:
                self._master.transport.abortConnection()
            self._master, self._has_had_master = connection, True
            self._greet(connection, message)
        elif connection is not self._master:
            connection.transport.abortConnection()
        elif message["op"] == "lease":
            grant = from_json(Grant, message["grant"]) if "grant" in message else None
            program = from_json(Program, message["program"]) if "program" in message else None
            self._attempts.obey(message["id"], from_json(Orders, message["orders"]), grant, program)
        elif message["op"] == "forget":
            self._attempts.forget(message["id"], from_json(Ending, message["ending"]))
        elif message["op"] == "ping":
            connection.send({"op": "pong"})

    def _greet(self, connection: Connection, message: Message) -> None:
        self._apply(message["settings"])
        self._save_state()
        sampled = [self._sample_owner(), deferLater(self._reactor, _SAMPLE_SECONDS, lambda: None)]
        DeferredList(sampled, fireOnOneCallback=True).addCallback(
            lambda _: connection.send({"op": "hello", **to_json(self._hello(message["known"]))})
        )

    def _hello(self, known: dict[str, float]) -> Hello:
        """`known` has the submission time of each lease that the master has here."""
        attempts = self._attempts.by_id.values()
        holdings = (
            Holding(one.lease.id, list(one.lease.cpus), one.record.job, one.record.orders)
            for one in attempts
            if one.lease.id not in known or one.lease.submitted_at not in (None, known[one.lease.id])
        )
        reports = tuple(attempt.report() for attempt in attempts)
        return Hello(
            __version__, os.getpid(), leases.VERSION, dict(self._attempts.unavailable), reports, tuple(holdings)
        )

    def _on_close(self, connection: Connection) -> None:
        if connection is self._master:
            self._master, self._master_left_at = None, self._reactor.seconds()
            self._leave_if_idle()

    def _send(self, message: Message) -> None:
        if self._master is not None:
            self._master.send(message)

    def _send_report(self, report: Report) -> None:
        self._send({"op": "report", **to_json(report)})

    def _tick(self) -> None:
        try:
            self._leave_if_idle()
            self._check_health()
            if not self._sampling.locked:
                self._sample_owner()
        except Exception:
            log.exception("a round of checks failed")

    def _sample_owner(self) -> Deferred[None]:
        sampled = self._sampling.run(lambda: Deferred.fromCoroutine(self._watch_owner()))
        return sampled.addErrback(lambda failure: log.error("cannot watch for the owner", exc_info=failure.value))

    async def _watch_owner(self) -> None:
        if not self._watched and not self._attempts.unavailable:
            return
        entries = [attempt.entry for attempt in self._attempts.by_id.values() if not attempt.is_empty]
        unavailable = await self._threads.call(self._owner.unavailable_nodes, self._watched, entries)
        if unavailable != self._attempts.unavailable:
            self._send({"op": "unavailable", "nodes": unavailable})
        self._attempts.follow_owners(unavailable)

    def _check_health(self) -> None:
        for name in self._checked if self._master is not None else ():
            interval = self._attempts.policies[name].hooks.health_seconds
            if time.monotonic() - self._checked_at.get(name, -float("inf")) >= interval:
                Deferred.fromCoroutine(self._check(name))

    async def _check(self, name: str) -> None:
        hooks = self._attempts.policies[name].hooks
        self._checked_at[name] = float("inf")
        try:
            variables = {"RACCOON_NODE": name}
            failure = await self._hooks.run("health check", [hooks.health_check], hooks.timeout_seconds, variables)
        finally:
            self._checked_at[name] = time.monotonic()
        if failure:
            log.warning("%s: %s", name, failure)
            self._send({"op": "drain", "node": name, "reason": failure})

    def _leave_if_idle(self) -> None:
        """Stop the daemon of the master's host once the master and the last job have gone."""
        if not self._local or self._master is not None:
            return
        is_due_back = os.path.exists(self._instance.up_marker) or not self._has_had_master
        if is_due_back and self._reactor.seconds() - self._master_left_at < _LINGER_SECONDS:
            return
        if all(attempt.record.phase is Phase.CLEAN for attempt in self._attempts.by_id.values()):
            with contextlib.suppress(ReactorNotRunning):
                self._reactor.stop()
