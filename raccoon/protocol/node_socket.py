"""Where a node daemon keeps its files, and how steps, PAM and `raccoon check` ask it or a shepherd a question."""

import json
import os.path
import socket
from typing import Any

from raccoon.system import sockets

CONTROL = "control.sock"
LOCK = "lock"
STEPS = "steps"  # a shepherd's socket, in its lease's spool directory
_ANSWER_SECONDS = 30

Message = dict[str, Any]


def folder(home: str, local: bool) -> str:
    """A real node's is named for it, since nodes may share their home."""
    return f"{home}/node" if local else f"{home}/hosts/{host_name()}"


def spool(home: str, local: bool) -> str:
    return f"{home}/spool" if local else f"{folder(home, local)}/spool"


def job_directory(home: str, lease_id: str) -> str:
    """Name the directory of a job's own files, which is the same on all its hosts."""
    return f"{home}/jobs/{lease_id}"


def scratch_directory(setting: str, lease_id: str, tag: str) -> str:
    return os.path.join(setting, f"raccoon-job-{lease_id}-{tag[:8]}")


def host_name() -> str:
    return socket.gethostname().split(".")[0].lower()


def encode(message: Message) -> bytes:
    return json.dumps(message, separators=(",", ":")).encode() + b"\n"


def ask(node_folder: str, message: Message) -> Message:
    """Ask a node daemon one question. Raises OSError if it is away."""
    return ask_at(f"{node_folder}/{CONTROL}", message)


def ask_at(path: str, message: Message) -> Message:
    with sockets.connect(path, _ANSWER_SECONDS) as connection, connection.makefile("rb") as lines:
        connection.sendall(encode(message))
        answer = lines.readline()
    if not answer.endswith(b"\n"):
        raise ConnectionResetError(0, "it closed the connection")
    return dict(json.loads(answer))
