"""Settings for the nodes that run jobs."""

import zoneinfo
from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from raccoon.config.values import FullPath, NodeNames, Seconds, Section, Size, Variables, Word, from_text
from raccoon.model.errors import RaccoonError
from raccoon.model.node_policy import Availability, HookPrograms, NodePolicy, OwnerAction, Window
from raccoon.policy.hours import parse_window


def _parse_zone(text: str) -> str:
    try:
        return zoneinfo.ZoneInfo(text).key
    except (KeyError, ValueError, OSError):
        raise RaccoonError(f"there is no time zone {text[:80]!r}; write one such as Europe/Berlin") from None


class Hooks(Section):
    prologue: FullPath | None = None
    """A program that the node daemon runs before each job. If it fails, the node is drained and the job requeued."""
    epilogue: FullPath | None = None
    """A program that it runs once a job's processes are gone. If it fails, the node is drained."""
    health_check: FullPath | None = None
    """A program that it runs every `health_interval`. If it fails, the node is drained."""
    health_interval: Seconds = 300
    """Time between health checks."""
    timeout: Seconds = Field(default=60, gt=0)
    """A hook that takes longer is killed, and has failed."""

    def programs(self) -> HookPrograms:
        paths = self.prologue or "", self.epilogue or "", self.health_check or ""
        return HookPrograms(*paths, self.health_interval, self.timeout)


class Available(Section):
    hours: tuple[Annotated[Window, from_text(parse_window)], ...] = ()
    """When the node takes jobs, such as `Mon-Fri 18:00-08:00` and `Sat-Sun`. Left out: at any time."""
    timezone: Annotated[str, from_text(_parse_zone)] | None = None
    """The zone of `hours`. Left out: the machines' own, which must be the same on the node and the master."""
    idle: Seconds = 0
    """How long the keyboard, the mouse and every login terminal must have been left alone."""
    activity_files: tuple[FullPath, ...] = ()
    """Files, with wildcards, whose modification also counts as the owner's activity."""
    max_load: float | None = Field(default=None, gt=0, allow_inf_nan=False)
    """The highest load, not counting Raccoon's jobs."""
    free_memory: Size = 0
    """The least available RAM. What Raccoon's jobs use counts as available."""
    free_swap: Size = 0
    """The least free swap, counted in the same way."""
    action: Literal["kill", "stop", "renice", "requeue"] = "stop"
    """What happens to running jobs when the node stops being available."""

    def conditions(self) -> Availability:
        return Availability(
            self.hours,
            self.timezone or "",
            self.idle,
            self.activity_files,
            self.max_load or 0,
            self.free_memory,
            self.free_swap,
            OwnerAction(self.action),
        )


class Allow(Section):
    queues: tuple[Word, ...] = ()
    """Only jobs of these queues, and of those with `role: special`, may use the node. Left out: any."""
    groups: tuple[str, ...] = ()
    """Only members of these groups. Left out: any."""
    programs: tuple[str, ...] = ()
    """Only jobs whose program has one of these names or paths, with wildcards. Left out: any."""


class NodeRange(Section):
    names: NodeNames
    """A name, a range such as `n[0-3]`, or a list of them."""
    transport: Literal["ssh", "local"] = "ssh"
    """`local` nodes are shares of the master itself."""
    cpus: PositiveInt | None = None
    """Processors on each node. Left out: as measured."""
    memory: Size | None = None
    """Memory that jobs can ask for on each node. Left out: as measured."""
    gpus: NonNegativeInt | None = None
    """GPUs on each node. Left out: as measured."""
    os: Word | None = None
    """The operating system that jobs can ask for. Left out: as measured."""
    arch: Word | None = None
    """The architecture that jobs can ask for. Left out: as measured."""
    properties: tuple[Word, ...] = ()
    """Words that jobs can ask for."""
    available: Available | None = None
    """For a workstation: when it may be used."""
    allow: Allow = Allow()
    """Which jobs may use the node. A job must pass each list that is given."""
    hooks: Hooks | None = None
    """Takes the place of the site's `hooks`."""


class NodeKeys(Section):
    nodes: tuple[NodeRange, ...] = ()
    """The nodes that get jobs. Left out: this machine, or the local nodes of `raccoon up --nodes`."""
    node_port: Annotated[int, Field(gt=0, lt=65536)] = 2709
    """The TCP port on which each node's `raccoon node` serves its metrics."""
    node_timeout: Seconds = Field(default=60, gt=0)
    """How long a node may be out of reach before its jobs fail or are requeued, unless most nodes are out of reach."""
    node_python: FullPath | None = None
    """The Python on the nodes in which Raccoon is installed. Left out: at the same path as on the master."""
    master_name: Word | None = None
    """The name by which nodes reach the master over SSH. Left out: its host name."""
    max_hosted_jobs: PositiveInt | None = None
    """The most jobs whose program runs on the master at once. Left out: 256, or no cap if every node is local."""
    on_node: bool = False
    """Run every job's program on its first node, as `--on-node` does. A queue's own `on_node` wins."""
    scratch: FullPath = "/tmp"
    """Where each job's own directory, `RACCOON_SCRATCH`, is made. It must exist on every node."""
    hooks: Hooks = Hooks()
    """Programs that run on the nodes."""
    wrapper: str | None = None
    """A program that is given every job's command as its arguments, and runs as the user."""
    environment: Variables = Field(default_factory=dict)
    """Variables that every job gets unless its submitter, or its user's, group's or queue's settings, set them."""

    def policy_of(self, entry: NodeRange) -> NodePolicy:
        availability = entry.available.conditions() if entry.available else None
        return NodePolicy(entry.cpus or 0, (entry.hooks or self.hooks).programs(), availability)
