"""The node daemon's Unix socket. The kernel says who is asking, and only an operator's connection can give orders."""

# mypy: allow-untyped-calls

import json
import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from twisted.internet.defer import Deferred
from twisted.internet.protocol import Factory
from twisted.protocols.basic import LineReceiver
from twisted.protocols.policies import TimeoutMixin

from raccoon.model.errors import RaccoonError
from raccoon.node.access import is_operator
from raccoon.protocol import node_socket
from raccoon.protocol.node_socket import Message
from raccoon.system import sockets

MAX_QUESTION_BYTES = 4096
MAX_ORDER_BYTES = 256 * 1024 * 1024
MAX_CONNECTIONS_PER_USER = 256
QUESTION_SECONDS = 10
_UNREADABLE = {"error": "the node daemon cannot read the request"}

Question = Callable[[sockets.Peer, Message], Awaitable[Message]]
log = logging.getLogger(__name__)


class Connection(LineReceiver, TimeoutMixin):
    delimiter = b"\n"
    transport: Any

    def __init__(self, server: "ControlServer") -> None:
        self._server = server

    def connectionMade(self) -> None:
        self._peer = sockets.peer_of(self.transport.getHandle())
        self._is_operator = is_operator(self._peer.uid)
        self._server.connections[self._peer.uid] += 1
        self.MAX_LENGTH = MAX_ORDER_BYTES if self._is_operator else MAX_QUESTION_BYTES
        if not self._is_operator:
            self.setTimeout(QUESTION_SECONDS)
            if self._server.connections[self._peer.uid] > MAX_CONNECTIONS_PER_USER:
                self._answer({"wait": True})

    def lineReceived(self, line: bytes) -> None:
        try:
            message = json.loads(line)
            # Only the master's messages have a version.
            question = None if "v" in message else self._server.questions.get(message["op"])
        except (ValueError, KeyError, TypeError, RecursionError):
            self._answer(_UNREADABLE)
            return
        if question is not None:
            self.pauseProducing()
            Deferred.fromCoroutine(self._ask(question, message))
        elif not self._is_operator:
            self._answer({"error": "only the master may give the node daemon orders"})
        elif "v" not in message:
            self._answer({"error": "the master is of an older release, and has to be upgraded too"})
        else:
            try:
                self._server.on_order(self, message)
            except Exception:
                log.exception("an order from the master failed")

    async def _ask(self, question: Question, message: Message) -> None:
        try:
            answer = await question(self._peer, message)
        except RaccoonError as error:
            answer = {"error": str(error)}
        except (ValueError, KeyError, TypeError, OverflowError):
            answer = _UNREADABLE
        except Exception as error:
            log.exception("a question failed")
            answer = {"error": f"the node daemon failed: {error!r}"}
        self._answer(answer)

    def lineLengthExceeded(self, line: bytes) -> None:
        self._answer({"error": f"the request is over the limit of {self.MAX_LENGTH:,} bytes"})

    def send(self, message: Message) -> None:
        self.transport.write(node_socket.encode(message))

    def _answer(self, message: Message) -> None:
        self.send(message)
        self.transport.loseConnection()

    def timeoutConnection(self) -> None:
        self.transport.abortConnection()

    def connectionLost(self, reason: Any = None) -> None:
        self.setTimeout(None)
        self._server.connections[self._peer.uid] -= 1
        self._server.on_close(self)


class ControlServer(Factory[Any]):
    noisy = False

    def __init__(
        self,
        questions: Mapping[str, Question],
        on_order: Callable[[Connection, Message], None],
        on_close: Callable[[Connection], None],
    ) -> None:
        self.questions, self.on_order, self.on_close = questions, on_order, on_close
        self.connections: Counter[int] = Counter()

    def buildProtocol(self, addr: Any) -> Connection:
        return Connection(self)
