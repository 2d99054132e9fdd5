"""Settings for queues."""

from pydantic import Field

from raccoon.config.queue_jobs import QueueRunKeys
from raccoon.config.values import Seconds, Section, Word


class Queue(QueueRunKeys):
    default: bool = False
    """Takes the jobs that name no queue. Left out everywhere: the first queue does."""
    max_time: Seconds | None = None
    """The longest time limit that a job may ask for."""
    default_time: Seconds = 3600
    """The time limit of a script that gives none, up to `max_time`."""


class QueueKeys(Section):
    queues: dict[Word, Queue] = Field(default={"batch": Queue(default=True)}, min_length=1)
    """Queues by name."""

    @property
    def default_queue(self) -> str:
        return next((name for name, queue in self.queues.items() if queue.default), next(iter(self.queues)))
