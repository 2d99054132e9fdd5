"""The shepherd's socket for the job's user: steps join and leave the job here, and a terminal is fetched.

Each connection carries one line of JSON and its answer. The one that fetches the terminal is given its master side,
sets its size and modes, and answers with one byte. It keeps the connection open, and closing that is a hang-up.
"""

import contextlib
import json
import os
import resource
import selectors
import socket
from collections.abc import Callable
from typing import Protocol

from raccoon.execution.container import Container
from raccoon.model.errors import RaccoonError
from raccoon.protocol import node_socket
from raccoon.protocol.leases import Lease
from raccoon.protocol.node_socket import Message
from raccoon.system import processes, sockets
from raccoon.system.limits import soft_limits
from raccoon.system.processes import Key, Process

MAX_STEPS = 10_000
_MOST_REQUEST_BYTES = 4096
_MOST_WAITING = 32


class StepOwner(Protocol):
    """What the socket needs of its shepherd."""

    def admit_step(self, step: Process) -> tuple[int, ...] | None:
        """Return the job's cores, or None if the step has to wait. Raises RaccoonError to refuse it."""

    def wants_terminal(self) -> bool: ...

    def on_terminal(self, slave: int) -> None: ...

    def on_hang_up(self) -> None: ...


class StepServer:
    def __init__(
        self, path: str, lease: Lease, container: Container, selector: selectors.BaseSelector, owner: StepOwner
    ) -> None:
        self._lease, self._container, self._selector, self._owner = lease, container, selector, owner
        self._sessions: dict[Key, Key | None] = {}  # for each step, the process that keeps its SSH session open
        self._prune_at = 16  # sessions
        self._connections: set[Key] = set()  # the sshd processes that carry the job's own steps
        self._waiting: dict[socket.socket, None] = {}  # connections that have yet to ask, oldest first
        self._terminal: socket.socket | None = None
        self._slave: int | None = None
        self._listener = sockets.listen(path, 0o600)
        os.chown(path, lease.uid, -1)
        self._watch(self._listener, self._accept)

    def _watch(self, connection: socket.socket, handler: Callable[[socket.socket], None]) -> None:
        connection.setblocking(False)
        self._selector.register(connection, selectors.EVENT_READ, lambda: handler(connection))

    def _accept(self, listener: socket.socket) -> None:
        with contextlib.suppress(OSError):
            connection, _ = listener.accept()
            self._watch(connection, self._serve)
            self._waiting[connection] = None
        # A shepherd that ran out of descriptors could keep no limit. A step whose connection is dropped tries again.
        if len(self._waiting) > _MOST_WAITING:
            self._stop_waiting(oldest := next(iter(self._waiting)))
            oldest.close()

    def _stop_waiting(self, connection: socket.socket) -> None:
        self._selector.unregister(connection)
        del self._waiting[connection]

    def _serve(self, connection: socket.socket) -> None:
        if connection not in self._waiting:
            return
        self._stop_waiting(connection)
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError, OverflowError, RecursionError):
            peer = sockets.peer_of(connection)
            request, caller = json.loads(connection.recv(_MOST_REQUEST_BYTES)), processes.inspect(peer.pid)
            # The pid is that of whoever connected, and may be another user's by now.
            if caller is not None and peer.uid == self._lease.uid == processes.uid_of(caller.pid):
                if request["op"] == "terminal" and self._terminal is None and self._owner.wants_terminal():
                    self._hand_over_terminal(connection, caller)
                    return
                connection.sendall(node_socket.encode(self._answer(request, caller)))
        connection.close()

    def _answer(self, request: Message, caller: Process) -> Message:
        try:
            if request["op"] == "join":
                return self._join(caller, bool(request["in_job"]))
        except RaccoonError as error:
            return {"error": str(error)}
        if request["op"] == "leave":
            # Its CPU time is the kernel's count, since a user's word for it could be anything.
            self._container.detach(caller, min(int(request["peak_bytes"]), 2**50))
            return {}
        return {"wait": True}

    def _join(self, step: Process, in_job: bool) -> Message:
        if len(self._sessions) >= self._prune_at:
            self._sessions = {key: session for key, session in self._sessions.items() if processes.is_alive(key)}
            self._prune_at = min(2 * len(self._sessions) + 16, MAX_STEPS)
        if len(self._sessions) >= MAX_STEPS:
            raise RaccoonError(f"the job is at the limit of {MAX_STEPS:,} commands at once")
        if (cores := self._owner.admit_step(step)) is None:
            return {"wait": True}
        self.attach(step, in_job)
        # A login gets sshd's limit on locked memory, which is too low for MPI. Lifting the hard one takes
        # CAP_SYS_RESOURCE; without that, the step still sets the soft one as far as it may.
        with contextlib.suppress(OSError):
            resource.prlimit(step.pid, resource.RLIMIT_MEMLOCK, resource.getrlimit(resource.RLIMIT_MEMLOCK))
        return {"cores": cores, "scratch": self._lease.scratch, "limits": soft_limits(["memlock"])}

    def attach(self, step: Process, in_job: bool) -> None:
        self._container.attach(step)
        self._sessions[step.key] = None
        parent = processes.inspect(step.parent)
        sshd = processes.sshd_above(step) if self._lease.node else None
        if parent is not None and sshd is not None:
            self._sessions[step.key] = parent.key
            self._container.leave_out(parent)
            # A job's connections are its own, but outside a job bpsh shares one with whatever else the user runs.
            if in_job and processes.uid_of(sshd.pid) == self._lease.uid:
                self._connections = {*filter(processes.is_alive, self._connections), sshd.key}

    def has_open_session(self) -> bool:
        """Whether whoever started one of the steps is still connected, and so whether the job is still running."""
        return any(session and processes.is_alive(session) for session in self._sessions.values())

    def helpers(self) -> list[Process]:
        """List the living steps, and what carries them."""
        keys = {*self._sessions, *filter(None, self._sessions.values()), *self._connections}
        return [process for key in keys if (process := processes.find(key)) and process.state != "Z"]

    def _hand_over_terminal(self, connection: socket.socket, caller: Process) -> None:
        master, self._slave = os.openpty()
        os.fchown(self._slave, self._lease.uid, -1)
        with contextlib.suppress(OSError):
            socket.send_fds(connection, [node_socket.encode({})], [master])
        os.close(master)
        self._container.leave_out(caller)
        self._terminal = connection
        self._watch(connection, self._read_terminal)

    def _read_terminal(self, connection: socket.socket) -> None:
        try:
            is_present = bool(connection.recv(_MOST_REQUEST_BYTES))
        except OSError:
            is_present = False
        if not is_present:
            self._owner.on_hang_up()
            self.release_terminal()
        elif self._slave is not None:
            self._owner.on_terminal(self._slave)
            os.close(self._slave)
            self._slave = None

    def release_terminal(self) -> None:
        """Tell the holder of the terminal that the job's processes are gone."""
        if self._terminal is not None and self._terminal.fileno() >= 0:
            self._selector.unregister(self._terminal)
            self._terminal.close()
