"""The whole settings file. A subject with keys at the top level brings them as a base class."""

from pydantic import Field, PositiveInt

from raccoon.config.mail import Mail
from raccoon.config.monitor import MonitorKeys
from raccoon.config.nodes import NodeKeys
from raccoon.config.policy import PolicyKeys
from raccoon.config.scheduling import SchedulingKeys
from raccoon.config.values import Seconds, Word
from raccoon.config.web import Web
from raccoon.config.wiki import Wiki
from raccoon.model.job import Owner
from raccoon.model.request import JobRequest


class Settings(MonitorKeys, PolicyKeys, SchedulingKeys, NodeKeys):
    cluster: Word = "raccoon"
    """The cluster's name, in Ganglia and in mail."""
    administrators: tuple[str, ...] = ()
    """Users, and groups as `@name`, who may change any job or node. Root and the daemon's own user always may."""
    allow_root_jobs: bool | None = None
    """Whether root may submit. Left out: not on the system's instance, but on any other."""
    kill_grace: Seconds = 10
    """Time between TERM and KILL when a job is cancelled or reaches a limit."""
    kill_timeout: Seconds = Field(default=120, gt=0)
    """After KILL, how long a job's processes may take to go before their node is drained."""
    keep_history: Seconds = 400 * 86400
    """How long finished jobs stay in the database."""
    max_jobs_per_user: PositiveInt = 250_000
    """The most unfinished jobs, array tasks included, that one user may have."""
    thread_timeout: Seconds = Field(default=120, gt=0)
    """A thread that is stuck for longer is hung. If jobs depend on it, the daemon stops, for systemd to restart."""
    wiki: Wiki = Wiki()
    web: Web = Web()
    mail: Mail = Mail()

    def wrapper_for(self, queue: str) -> str | None:
        return (self.queues[queue].wrapper if queue in self.queues else None) or self.wrapper

    def environment_for(self, owner: Owner, request: JobRequest) -> dict[str, str]:
        """The variables that the site gives a job unless its submitter set them."""
        # A later one prevails, so the group that the job runs under follows the user's others.
        groups = (self.groups.get(group) for group in (*owner.groups, owner.group))
        layers = (self, self.queues.get(request.queue), *groups, self.users.get(owner.user))
        return {name: value for layer in layers if layer is not None for name, value in layer.environment.items()}

    def runs_on_node(self, request: JobRequest) -> bool:
        """Whether the job's program runs on its first node, and not on the master."""
        queue = self.queues.get(request.queue)
        by_default = self.on_node if queue is None or queue.on_node is None else queue.on_node
        return request.on_node or by_default
