"""Refusing requests that can never be met, and counting site-wide resources. Belongs to the wiki thread."""

from collections.abc import Iterator

from raccoon.daemon.core import Core
from raccoon.model.job import Job, Owner
from raccoon.model.reason import Code
from raccoon.model.request import JobRequest
from raccoon.model.rules import Quota
from raccoon.model.text import suggestion
from raccoon.sched.feasibility import Feasibility


class Requests:
    def __init__(self, core: Core) -> None:
        self._core = core
        self._nodes = core.inventory.nodes
        self._feasibility = Feasibility(self._nodes)
        core.rules.request_checks += [self._node_faults, self._resource_faults]
        core.rules.quotas.append(self._resources)

    def _node_faults(self, owner: Owner, request: JobRequest) -> Iterator[str]:
        core = self._core
        if core.inventory.nodes is not self._nodes:
            self._nodes = core.inventory.nodes
            self._feasibility = Feasibility(self._nodes)
        yield from self._feasibility.faults(request, core.rules.limits_of(owner, request))
        if request.reserve and not core.settings.max_reservations:
            yield "this site has turned reservations off (max_reservations: 0); leave out -R y"

    def _resource_faults(self, owner: Owner, request: JobRequest) -> Iterator[str]:
        counts = self._core.settings.resources
        for name, amount in request.resources:
            if name not in counts:
                known = f"the site counts {', '.join(counts)}" if counts else "the setting `resources` lists none"
                yield f"there is no resource {name!r} ({known}){suggestion(name, counts)}"
            elif amount > counts[name]:
                yield f"the job asks for {name}={amount}, but the site has {counts[name]}; ask for fewer"

    def _resources(self, job: Job) -> list[Quota]:
        if not job.request.resources:
            return []
        quotas = []
        for name, amount in job.request.resources:
            limit = self._core.settings.resources.get(name, 0)
            label = f"{amount} of the site's {limit} {name}"
            quotas.append(Quota(f"resource:{name}", amount, limit, label, Code.SITE_RESOURCE))
        return quotas
