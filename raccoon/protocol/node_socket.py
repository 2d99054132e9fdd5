"""Where a node daemon keeps its files, and the lines of JSON on its socket. docs/nodes.md lists the messages."""

import json
import socket
from typing import Any

from raccoon.system import sockets

CONTROL = "control.sock"
LOCK = "lock"
_ANSWER_SECONDS = 30

Message = dict[str, Any]


def folder(home: str, local: bool) -> str:
    """A real node's is named for it, since nodes may share their home."""
    return f"{home}/node" if local else f"{home}/hosts/{host_name()}"


def host_name() -> str:
    return socket.gethostname().split(".")[0].lower()


def encode(message: Message) -> bytes:
    return json.dumps(message, separators=(",", ":")).encode() + b"\n"


def ask(node_folder: str, message: Message) -> Message:
    """One question and its answer. Raises OSError if the daemon is away."""
    with sockets.connect(f"{node_folder}/{CONTROL}", _ANSWER_SECONDS) as connection, connection.makefile("rb") as lines:
        connection.sendall(encode(message))
        answer = lines.readline()
    if not answer.endswith(b"\n"):
        raise ConnectionResetError(0, "it closed the connection")
    return dict(json.loads(answer))
