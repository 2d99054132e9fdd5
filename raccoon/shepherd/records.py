"""The files in an attempt's spool folder, and the messages on its socket.

A shepherd can be older than the daemon that collects it, so a later format may add fields but never drop one.
"""

import json
import os
import socket
from typing import NamedTuple

SPOOL_FORMAT = 1

SPEC = "spec"  # locked for as long as the attempt has a shepherd
CLAIMED = "claimed"  # once it exists, the program is never started again
EXIT = "exit"
CONTROL = "control"  # the daemon's socket
TERMINAL = "terminal"  # the socket that an interactive job's user attaches to

TAG_VARIABLE = "RACCOON_JOB_TAG"


class Request(NamedTuple):
    """For a shepherd, with the descriptors of the folder's locked spec and of its listening control socket."""

    folder: str
    spec: int
    control: int

    def send(self, channel: socket.socket) -> None:
        socket.send_fds(channel, [os.fsencode(self.folder)], [self.spec, self.control])

    @classmethod
    def receive(cls, channel: socket.socket) -> "Request | None":
        folder, descriptors, _, _ = socket.recv_fds(channel, 8192, 2)
        return cls(os.fsdecode(folder), *descriptors) if folder else None


class Spec(NamedTuple):
    tag: str
    user: str
    uid: int
    gid: int
    argv: list[str]
    environment: dict[str, str]
    workdir: str
    umask: int
    stdout: str | None  # None in an interactive job
    stderr: str | None
    append: bool
    files: dict[str, str]  # by name: written to the folder, for the user alone to read
    wall_seconds: float
    grace_seconds: float
    memory_bytes: int = 0
    cpu_seconds: float = 0
    stdin: str | None = None
    original: tuple[str, str] | None = None  # a script's own path, and its copy's


class Orders(NamedTuple):
    """All that the daemon wants of a shepherd, so that sending it again is harmless."""

    stop: bool
    suspended: bool
    wall_seconds: float


class Exit(NamedTuple):
    outcome: str | None  # a final state, or None if the job stopped on the daemon's order
    reason: str
    ended_at: float
    started_at: float | None = None
    exit_code: int | None = None
    signal: int | None = None
    cpu_seconds: float = 0.0
    peak_memory_bytes: int = 0
    wall_seconds: float | None = None


def encode(record: Spec | Orders | Exit) -> bytes:
    return json.dumps(record._asdict()).encode() + b"\n"
