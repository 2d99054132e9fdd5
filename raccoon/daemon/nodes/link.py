"""The standing connection to one node daemon, made again whenever it breaks. Belongs to the wiki thread.

A link is up once the daemon has answered the settings with its status, and lost when it has been down or silent for
`node_timeout`. Until then its jobs are left alone, so that restarting a node daemon harms none.
"""

import abc
import logging
import os
import subprocess
import sys
import time
from collections.abc import Callable

from raccoon.daemon.core import Core
from raccoon.daemon.nodes.pipes import Pipe
from raccoon.daemon.worker import Timer
from raccoon.model.units import format_duration
from raccoon.protocol import node_socket, ssh
from raccoon.protocol.node_socket import Message
from raccoon.system import sockets

BEATS_PER_TIMEOUT = 5
_CONNECT_SECONDS = 60
_ALIVE_OPTIONS = ("ControlPath=none", "ServerAliveInterval=30", "ServerAliveCountMax=4")
# Between starts of a local daemon that keeps failing.
_RESTART_SECONDS = 2
log = logging.getLogger(__name__)


class Link(abc.ABC):
    is_local = False
    _first_retry_seconds, _longest_retry_seconds = 0.25, 30.0

    def __init__(
        self,
        core: Core,
        name: str,
        greeting: Callable[["Link"], Message],
        on_message: Callable[["Link", Message], None],
        on_change: Callable[["Link"], None],
    ) -> None:
        self._core, self.name = core, name
        self._greeting, self._on_message, self._on_change = greeting, on_message, on_change
        self.leases: dict[str, str] = {}  # the ids of their jobs
        self.is_up = self.is_lost = False
        self.trouble = ""  # why it is not up, once it has been tried
        self._pipe: Pipe | None = None
        self._retry: Timer | None = None
        self._retry_seconds = self._first_retry_seconds
        self._missed_beats = 0
        self._opened_at = 0.0

    @abc.abstractmethod
    def _open(self, pipe: Pipe) -> None:
        """Raises OSError if that fails at once."""

    def connect(self) -> None:
        """Now, unless a connection is made or being made."""
        if self._pipe is not None:
            return
        self.close()
        self._opened_at = time.monotonic()
        self._pipe = pipe = Pipe(self._core, self._take, self._on_closed)
        try:
            self._open(pipe)
        except OSError as error:
            self._on_closed(pipe, f"its node daemon does not answer: {error.strerror}")
        else:
            self.greet()

    def greet(self) -> None:
        self.send(self._greeting(self))

    def send(self, message: Message) -> None:
        if self._pipe is not None:
            self._pipe.send(message)

    def close(self) -> None:
        if self._retry is not None:
            self._retry.cancel()
        if self._pipe is not None:
            self._pipe.close()
        self._pipe = self._retry = None
        self.is_up = False

    def beat(self) -> None:
        """Silence is counted in these calls, so that a pause of the master is not taken for a node's."""
        if self.is_up and not self.leases:
            return
        self._missed_beats += 1
        is_newly_lost = self._missed_beats > BEATS_PER_TIMEOUT and not self.is_lost
        silence = f"it has not answered for {format_duration(self._core.settings.node_timeout)}"
        self.is_lost |= is_newly_lost
        has_failed = self.is_lost if self.is_up else time.monotonic() - self._opened_at > _CONNECT_SECONDS
        if self._pipe is not None and has_failed:
            self._on_closed(self._pipe, silence)
        elif is_newly_lost:
            self.trouble = self.trouble or silence
            self._on_change(self)
        elif self.is_up:
            self.send({"op": "ping"})

    def _take(self, pipe: Pipe, message: Message) -> None:
        if pipe is not self._pipe:
            return
        self._missed_beats = 0
        self._on_message(self, message)
        if not self.is_up:
            if self.trouble and not self.is_local:
                log.info("%s answers again", self.name)
            self.is_up, self.is_lost, self.trouble = True, False, ""
            self._retry_seconds = self._first_retry_seconds
            self._on_change(self)

    def _on_closed(self, pipe: Pipe, why: str) -> None:
        if pipe is not self._pipe:
            return
        if self.is_up:
            self._missed_beats = 0
        if self.is_up or not (self.trouble or self.is_local):
            log.warning("%s: %s", self.name, why)
        self.close()
        self.trouble = why
        # A node with jobs is tried often, so that its return is seen before they are given up.
        longest = self._core.settings.node_timeout / 10 if self.leases else self._longest_retry_seconds
        self._retry = self._core.wiki.later(min(self._retry_seconds, longest), self.connect)
        self._retry_seconds = min(self._retry_seconds * 1.5, self._longest_retry_seconds)
        self._on_change(self)


class SshLink(Link):
    def _open(self, pipe: Pipe) -> None:
        python = self._core.settings.node_python or sys.executable
        line = ssh.module_line(python, "raccoon.protocol.relay", str(self._core.instance.home), "node")
        pipe.run(ssh.command(self.name, line, _ALIVE_OPTIONS))


class LocalLink(Link):
    """To the one daemon of all local nodes, which is started whenever it is missing."""

    is_local = True
    _first_retry_seconds = _longest_retry_seconds = 0.03
    _started_at = -float("inf")
    _daemon: subprocess.Popen[bytes] | None = None

    def _open(self, pipe: Pipe) -> None:
        folder = node_socket.folder(str(self._core.instance.home), local=True)
        try:
            pipe.adopt(sockets.connect(f"{folder}/{node_socket.CONTROL}", timeout_seconds=0))
        except (FileNotFoundError, ConnectionRefusedError):
            is_starting = self._daemon is not None and self._daemon.poll() is None
            if not is_starting and time.monotonic() - self._started_at > _RESTART_SECONDS:
                self._started_at, self._daemon = time.monotonic(), self._start()
            raise

    def _start(self) -> subprocess.Popen[bytes]:
        instance = self._core.instance
        with (instance.logs / "node.log").open("ab") as log_file:
            return subprocess.Popen(
                [sys.executable, "-P", "-m", "raccoon.node"],
                stdin=subprocess.DEVNULL,
                stdout=log_file,
                stderr=log_file,
                cwd="/",
                env={**os.environ, "RACCOON_HOME": str(instance.home)},
                start_new_session=True,
            )
