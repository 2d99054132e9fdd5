"""The standing connection to one node daemon, made again whenever it breaks. Belongs to the wiki thread.

A link is up once the daemon has answered the master's hello. Apart from that, silence has three grades:

    not answering    it has missed two beats
    silent           it has missed them for `node_timeout`
    lost             and not through the master's own fault; only now are its jobs given up
"""

import logging
from collections.abc import Collection
from typing import NamedTuple, Protocol

from raccoon.daemon.core import Core
from raccoon.daemon.nodes.transports import Pipe, Transport
from raccoon.daemon.worker import Timer
from raccoon.model.text import printable
from raccoon.model.units import format_duration
from raccoon.protocol import leases
from raccoon.protocol.leases import Hello
from raccoon.protocol.node_socket import Message
from raccoon.protocol.records import from_json

BEATS_PER_TIMEOUT = 5
_CONNECT_SECONDS = 60
_SLOW_RETRY_SECONDS = 1
log = logging.getLogger(__name__)


class Leftover(NamedTuple):
    """A lease that belongs to no active job, and is not yet clean. Its nodes take no new job."""

    nodes: Collection[str]
    is_given_up: bool  # and so is being killed; any other is left to run


class LinkOwner(Protocol):
    def greeting(self, link: "Link") -> Message: ...

    def on_hello(self, link: "Link", hello: Hello) -> None: ...

    def on_message(self, link: "Link", message: Message) -> None: ...

    def on_change(self, link: "Link") -> None: ...


class Link:
    def __init__(self, core: Core, name: str, transport: Transport, owner: LinkOwner) -> None:
        self._core, self.name, self._transport, self._owner = core, name, transport, owner
        self.is_local = transport.is_local
        self.leases: dict[str, str] = {}  # the ids of their jobs
        self.leftovers: dict[str, Leftover] = {}
        self.unavailable: dict[str, str] = {}  # by node: why its owner has a claim on it
        self.is_up = self.is_lost = False
        self.is_outdated = False  # its daemon is too old to take orders, but keeps its jobs
        self.trouble = ""  # why it is not up, once it has been tried
        self.heard_at = core.wiki.now()
        self._pipe: Pipe | None = None
        self._retry: Timer | None = None
        self._retry_seconds = transport.first_retry_seconds
        self._opened_at = 0.0
        # Silence is counted in beats, so that a pause of the master is not taken for a node's.
        self._missed_beats = self._unexcused_beats = 0

    @property
    def is_answering(self) -> bool:
        return self._missed_beats < 2

    @property
    def is_silent(self) -> bool:
        return self._missed_beats > BEATS_PER_TIMEOUT

    def is_blocked(self, lease_id: str, nodes: Collection[str]) -> bool:
        """Whether a leftover stands in the way of this lease."""
        return lease_id in self.leftovers or any(
            node in left.nodes for left in self.leftovers.values() for node in nodes
        )

    def connect(self) -> None:
        """Connect now, unless a connection is made or being made."""
        if self._pipe is not None:
            return
        self.close()
        self._opened_at = self._core.wiki.now()
        try:
            self._pipe = self._transport.open(self._on_message, self._on_closed)
        except OSError as error:
            self._fail(f"its node daemon does not answer: {error.strerror}")
        else:
            self.greet()

    def greet(self) -> None:
        """Send the settings, and ask for a report on everything."""
        self.send(self._owner.greeting(self))

    def send(self, message: Message) -> None:
        if self._pipe is not None:
            self._pipe.send({**message, "v": leases.VERSION})

    def close(self) -> None:
        if self._retry is not None:
            self._retry.cancel()
        if self._pipe is not None:
            self._pipe.close()
        self._pipe = self._retry = None
        self.is_up = False

    def beat(self, is_excused: bool) -> None:
        """Ask for a sign of life, and count the silence. An excused one does not make the link lost."""
        before = self.is_silent, self.is_lost
        self._missed_beats += 1
        self._unexcused_beats = 0 if is_excused else self._unexcused_beats + 1
        self.is_lost |= self._unexcused_beats > BEATS_PER_TIMEOUT
        silence = f"it has not answered for {format_duration(self._core.settings.node_timeout)}"
        has_failed = self.is_silent if self.is_up else self._core.wiki.now() - self._opened_at > _CONNECT_SECONDS
        if self._pipe is not None and has_failed:
            self._fail(silence)
        elif (self.is_silent, self.is_lost) != before:
            self.trouble = self.trouble or silence
            self._owner.on_change(self)
        elif self.is_up:
            self.send({"op": "ping"})

    def _on_message(self, pipe: Pipe, message: Message) -> None:
        if pipe is not self._pipe:
            return
        if message.get("op", "hello") == "hello":
            self._on_hello(from_json(Hello, message))
        elif self.is_up:
            self._note_heard()
            self._owner.on_message(self, message)

    def _note_heard(self) -> None:
        self._missed_beats = self._unexcused_beats = 0
        self.heard_at = self._core.wiki.now()

    def _on_hello(self, hello: Hello) -> None:
        self.is_outdated = self._transport.must_replace(hello)
        if self.is_outdated:
            self._fail(f"its node daemon is still Raccoon {hello.version}; restart it, which harms no job")
            return
        if self.trouble and not self.is_local:
            log.info("%s answers again", self.name)
        self._note_heard()
        self._owner.on_hello(self, hello)
        self.is_up, self.is_lost, self.trouble = True, False, ""
        self._retry_seconds = self._transport.first_retry_seconds
        self._owner.on_change(self)

    def _on_closed(self, pipe: Pipe, why: str) -> None:
        if pipe is self._pipe:
            if self.is_up and self.is_answering:
                self._note_heard()
            self._fail(why)

    def _fail(self, why: str) -> None:
        if self.is_up or not (self.trouble or self.is_local):
            log.warning("%s: %s", self.name, why)
        is_news = self.is_up or printable(why) != self.trouble
        self.close()
        self.trouble = printable(why)
        # A node with jobs is tried often, so that its return is seen before they are given up.
        longest = self._transport.longest_retry_seconds
        delay = min(self._retry_seconds, self._core.settings.node_timeout / 10 if self.leases else longest)
        if self.is_local and self.is_silent:
            delay = _SLOW_RETRY_SECONDS
        self._retry = self._core.wiki.later(delay, self.connect)
        self._retry_seconds = min(self._retry_seconds * 1.5, longest)
        if is_news:
            self._owner.on_change(self)
