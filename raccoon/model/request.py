"""What a user asks for: the public request, and the private payload that runs.

Paths, arguments and variables are text decoded as UTF-8 with `surrogateescape`, so any bytes survive.
"""

from collections.abc import Iterator
from typing import NamedTuple

from raccoon.model.nodespec import NodeSpec

MAX_SCRIPT_BYTES = 4 * 1024 * 1024
MAIL_EVENTS = ("begin", "end", "abort", "requeue", "suspend")
DEPENDENCY_KINDS = ("afterok", "afternotok", "afterany", "after", "singleton")


class Array(NamedTuple):
    ranges: tuple[tuple[int, int, int], ...]  # first, last, step
    max_running: int | None = None

    @property
    def size(self) -> int:
        """An index that is given twice counts twice."""
        return sum(len(range(first, last + 1, step)) for first, last, step in self.ranges)

    def indices(self) -> Iterator[int]:
        for first, last, step in self.ranges:
            yield from range(first, last + 1, step)


class Dependency(NamedTuple):
    kind: str
    jobs: tuple[str, ...] = ()


class JobRequest(NamedTuple):
    """Zero or empty means "not asked for". Admission fills in processors, wall_seconds, queue and name."""

    processors: int = 0
    wall_seconds: int = 0
    nodespec: NodeSpec | None = None  # without one, the processors may be anywhere
    cpus_per_task: int = 1  # a task's processors are on one node
    memory_bytes: int = 0
    memory_scope: str = "job"
    cpu_seconds: int = 0
    arch: str = ""
    os: str = ""
    resources: tuple[tuple[str, int], ...] = ()  # site-wide counted ones, such as licences
    queue: str = ""
    project: str = ""
    name: str = ""
    program: str = ""  # the first word of the command, for rules about software
    begin_at: float = 0
    reserve: bool = False
    array: Array | None = None
    dependencies: tuple[Dependency, ...] = ()
    interactive: bool = False
    on_node: bool = False
    rerun: bool = False
    mail_events: tuple[str, ...] = ("end", "abort")
    mail_to: str = ""
    workdir: str = ""
    output_folder: str = ""
    stdout: str = ""
    stderr: str = ""
    join: str = ""  # "oe" or "eo"
    dialect: str = ""  # the batch system that the script was written for
    append_output: bool = False
    stdin: str = ""
    moved_to: str = ""  # the hold or standby queue that ranks and charges it; it still runs as `queue` says
    avoided_nodes: tuple[str, ...] = ()  # it could not start there, and is kept off them until it has begun

    @property
    def current_queue(self) -> str:
        return self.moved_to or self.queue

    @property
    def shared(self) -> bool:
        return self.nodespec is not None and self.nodespec.shared

    @property
    def exclusive(self) -> bool:
        return self.nodespec is not None and self.nodespec.exclusive


class Payload(NamedTuple):
    """Only the job itself ever sees this. With a script, the script's copy takes the place of argv[0]."""

    argv: tuple[str, ...]
    environment: dict[str, str]
    umask: int = 0o022
    script: bytes | None = None
    # The submitter's soft resource limits, as in {"stack": 8388608}; -1 is unlimited.
    limits: dict[str, int] = {}  # noqa: RUF012 (nothing changes it)
    own_variables: tuple[str, ...] = ()  # names of the variables that the user set for this job
