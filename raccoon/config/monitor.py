"""Settings for metrics: where they come from and where they are served."""

from pydantic import Field

from raccoon.config.values import Address, Seconds, Section


class Supermon(Section):
    sources: tuple[Address, ...] = ()
    """`mon` or `supermon` servers to poll, beyond the nodes' own daemons."""
    interval: Seconds = Field(default=15, gt=0)
    """Time between polls. A host is down after four intervals of silence, but never less than 5 seconds."""
    forget_after: Seconds = 7 * 86400
    """How long a host that `nodes` does not list is still shown after its last sample."""


class Ganglia(Section):
    listen: Address | None = None
    """Where gmetad polls. Left out, or with port 0: a free port, which is kept."""


class MonitorKeys(Section):
    supermon: Supermon = Supermon()
    ganglia: Ganglia = Ganglia()
