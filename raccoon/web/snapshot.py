"""All that a page may show, as it was at one moment. It holds no job's arguments, environment, script or output."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from raccoon.model.job import Job, Share
from raccoon.model.node import Node
from raccoon.model.reason import Reason
from raccoon.model.rules import Closure
from raccoon.web.history import Reading, Sample


class Stay(NamedTuple):
    """A job on its nodes, now or as planned."""

    job: Job
    start: float
    end: float
    shares: tuple[Share, ...]
    kind: str  # "running", "reserved" (no later job may delay it) or "planned"


class Daemon(NamedTuple):
    version: str = ""
    started_at: float = 0
    threads: Mapping[str, str] = {}  # "ok", "hung" or "dead"
    busy_seconds: Mapping[str, float] = {}  # by thread, on the task in hand
    events: Mapping[str, int] = {}  # submissions, and jobs that entered each state, since the start
    waited_seconds: float = 0  # by all the jobs that first started since then
    first_starts: int = 0


class Snapshot(NamedTuple):
    now: float
    cluster: str = "raccoon"
    scheduler: str = "builtin"
    hide_names: bool = False
    refresh_seconds: float = 5
    sample_seconds: float = 15
    queues: Sequence[str] = ()
    nodes: Mapping[str, Node] = {}
    hosts: Mapping[str, Reading] = {}
    used_cpus: Mapping[str, int] = {}  # by node
    history: Sequence[Sample] = ()
    active: Mapping[str, Job] = {}
    waiting: Mapping[str, Job] = {}
    why: Callable[[str], Reason | None] = lambda job_id: None
    order: Sequence[Job] = ()  # the best waiting jobs, best first
    planned: Sequence[Stay] = ()
    closures: Sequence[Closure] = ()
    has_accounts: bool = False  # allocations or shares
    daemon: Daemon = Daemon()
