"""The Wiki socket. Runs on the reactor: one request and one reply to a connection, for Maui's user alone."""

# mypy: allow-untyped-calls

import logging
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from twisted.internet.error import ConnectionDone
from twisted.internet.protocol import Protocol, ServerFactory, connectionDone
from twisted.python.failure import Failure

from raccoon.daemon.core import Core
from raccoon.daemon.maui.peer import owner_of_peer
from raccoon.daemon.maui.setup import maui_uid
from raccoon.model.errors import Fault, RaccoonError
from raccoon.wiki import envelope, replies
from raccoon.wiki.framing import FrameReader, frame
from raccoon.wiki.requests import Action, Query, parse_request

MAX_CONNECTIONS = 32
# To send a whole request, and again to take the reply. Maui itself gives up after 9 s.
PATIENCE_SECONDS = 10
_QUIET_SECONDS = 60
log = logging.getLogger(__name__)


class Answer(NamedTuple):
    payload: bytes
    on_delivery: Callable[[], None] | None = None  # run on the wiki thread, once the peer has read all of it


class _Connection(Protocol):
    transport: Any

    def __init__(self, server: "Server") -> None:
        self._server, self._core = server, server.core
        self._reader: FrameReader | None = FrameReader()
        self._key: int | None = None
        self._on_delivery: Callable[[], None] | None = None
        self._timer: Any = None

    def connectionMade(self) -> None:
        self._wait(self._refuse, RaccoonError(f"no whole request came in {PATIENCE_SECONDS} s", Fault.OVER_LIMIT))
        try:
            self._server.admit(self)
        except RaccoonError as error:
            self._refuse(error)

    def dataReceived(self, data: bytes) -> None:
        try:
            if self._reader is None or (body := self._reader.feed(data)) is None:
                return
            payload, self._key = envelope.unseal(body)
            if self._key is not None and self._core.settings.wiki.key not in (None, self._key):
                self._key = self._core.settings.wiki.key
                raise RaccoonError("the checksum key is not wiki.key; correct that, or leave it out", Fault.FORBIDDEN)
            request = parse_request(payload)
        except RaccoonError as error:
            self._refuse(error)
            return
        self._reader = None
        self._stop_waiting()
        self._core.wiki.post(self._answer, request)

    def _answer(self, request: Query | Action) -> None:
        """On the wiki thread."""
        answer = Answer(replies.refusal(RaccoonError("an internal error; see the daemon's log", Fault.INTERNAL)))
        try:
            answer = self._server.answer(request)
        except RaccoonError as error:
            self._server.complain(f"{request.command} refused", error)
            answer = Answer(replies.refusal(error))
        finally:
            self._core.reactor.callFromThread(self._send, answer)

    def _refuse(self, error: RaccoonError) -> None:
        self._reader = None
        self._server.complain("a connection to the Wiki socket is refused", error)
        self._send(Answer(replies.refusal(error)))
        # Closing on unread input would hide the refusal from its sender, but strangers may not pile up.
        if self not in self._server.served and len(self._server.refused) > MAX_CONNECTIONS:
            self.transport.loseConnection()

    def _send(self, answer: Answer) -> None:
        if self.transport.connected:
            self._on_delivery = answer.on_delivery
            self.transport.write(frame(envelope.seal(answer.payload, self._key, time.time())))
            self.transport.loseWriteConnection()
            self._wait(self.transport.abortConnection)

    def _wait(self, function: Callable[..., None], *arguments: object) -> None:
        self._stop_waiting()
        self._timer = self._core.reactor.callLater(PATIENCE_SECONDS, function, *arguments)

    def _stop_waiting(self) -> None:
        if self._timer is not None and self._timer.active():
            self._timer.cancel()

    def connectionLost(self, reason: Failure = connectionDone) -> None:
        self._stop_waiting()
        self._server.served.discard(self)
        self._server.refused.discard(self)
        # A peer that closes with part of the reply unread resets the connection instead.
        if self._on_delivery is not None and reason.check(ConnectionDone):
            self._core.wiki.post(self._on_delivery)


class Server(ServerFactory):
    def __init__(self, core: Core, answer: Callable[[Query | Action], Answer]) -> None:
        self.core, self.answer = core, answer
        self.served: set[_Connection] = set()
        self.refused: set[_Connection] = set()
        self._uid = maui_uid(core.settings.wiki.user)
        self._complained_at: dict[tuple[str, Fault], float] = {}
        # Not on the wiki thread, which never waits on the user database.
        core.on_reload.append(lambda: core.xmlrpc.post(self._look_up_user))

    def buildProtocol(self, addr: object) -> _Connection:
        return _Connection(self)

    def _look_up_user(self) -> None:
        try:
            self._uid = maui_uid(self.core.settings.wiki.user)
        except RaccoonError as error:
            log.error("%s; the Wiki socket still serves uid %d", error, self._uid)

    def admit(self, connection: _Connection) -> None:
        self.refused.add(connection)
        peer, local = connection.transport.getPeer(), connection.transport.getHost()
        try:
            uid = owner_of_peer((peer.host, peer.port), (local.host, local.port))
        except OSError as error:
            raise RaccoonError(f"the kernel will not say who is calling: {error.strerror}", Fault.FORBIDDEN) from None
        if uid != self._uid:
            caller = "a caller that the kernel cannot name" if uid is None else f"uid {uid}"
            raise RaccoonError(f"only wiki.user (uid {self._uid}) may use this socket, not {caller}", Fault.FORBIDDEN)
        if len(self.served) >= MAX_CONNECTIONS:
            raise RaccoonError(f"there are already {MAX_CONNECTIONS} connections, which is the limit", Fault.OVER_LIMIT)
        self.refused.discard(connection)
        self.served.add(connection)

    def complain(self, what: str, error: RaccoonError) -> None:
        """From any thread. Maui shows no refusal's text, so the log must; but it asks again every second."""
        now = time.monotonic()
        if now - self._complained_at.get((what, error.code), -_QUIET_SECONDS) >= _QUIET_SECONDS:
            self._complained_at[what, error.code] = now
            log.warning("%s: %s", what, error)
