"""Settings for queues."""

import math
from typing import Literal

from pydantic import Field, PositiveInt

from raccoon.config.caps import Caps, Members, Priority
from raccoon.config.values import NodeNames, Seconds, Section, Size, Variables, Word
from raccoon.model.rules import NodeLimit
from raccoon.policy import site


def whole_seconds(seconds: float | None) -> int | None:
    return math.ceil(seconds) if seconds else None


class Queue(Caps):
    default: bool = False
    """Takes the jobs that name no queue. Left out everywhere: the first queue does."""
    role: site.Role = "normal"
    """Jobs start in the order of these roles. `outside` is outside the facilities' shares."""
    priority: Priority = 0
    """Among queues of one role, the higher goes first."""
    nodes: NodeNames | None = None
    """The only nodes that its jobs may use. Left out: all."""
    allow: Members = ()
    """The only users, and groups as `@name`, who may submit to it. Left out: anyone."""
    deny: Members = ()
    """Users and groups who may not, whatever `allow` says."""
    max_time: Seconds | None = None
    """The longest time limit that a job may ask for."""
    default_time: Seconds = 3600
    """The time limit of a script that gives none, up to `max_time`."""
    default_memory: Size = 0
    """Memory for each processor of a job that asks for none."""
    min_processors: PositiveInt = 1
    """The fewest processors that a job may ask for."""
    max_processors: PositiveInt | None = None
    """The most processors that a job may ask for."""
    charge_factor: float = Field(default=1, ge=0, le=1000)
    """What one processor-hour here counts as, against allocations and fair shares."""
    preempts: dict[Word, Literal["suspend", "requeue"]] = Field(default_factory=dict)
    """Lower queues whose running jobs make way for this one's, and how: `{standby: requeue}`."""
    per_user: Caps = Caps()
    """Caps on each user in this queue. The same keys directly under the queue cap all its jobs together."""
    wrapper: str | None = None
    """Takes the place of the site's `wrapper`."""
    on_node: bool | None = None
    """Takes the place of the site's `on_node`."""
    environment: Variables = Field(default_factory=dict)
    """Variables that a job gets unless its submitter set them."""

    def policy(self, name: str) -> site.Queue:
        return site.Queue(
            role=self.role,
            priority=self.priority,
            nodes=NodeLimit(frozenset(self.nodes), f"of queue {name}") if self.nodes else None,
            allow=frozenset(self.allow),
            deny=frozenset(self.deny),
            default_seconds=math.ceil(self.default_time),
            default_memory_bytes=self.default_memory,
            max_seconds=whole_seconds(self.max_time),
            min_processors=self.min_processors,
            max_processors=self.max_processors,
            charge_factor=self.charge_factor,
            preempts=self.preempts,
            caps=self.caps(),
            per_user=self.per_user.caps(),
        )


class QueueKeys(Section):
    queues: dict[Word, Queue] = Field(default={"batch": Queue(default=True)}, min_length=1)
    """Queues by name."""

    @property
    def default_queue(self) -> str:
        return next((name for name, queue in self.queues.items() if queue.default), next(iter(self.queues)))
