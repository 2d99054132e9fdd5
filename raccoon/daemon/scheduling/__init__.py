"""Deciding when and where jobs start: the planner in `raccoon.sched`, joined to the ledger and the clock."""

from raccoon.daemon.core import Core
from raccoon.daemon.scheduling import reservations, why
from raccoon.daemon.scheduling.gate import Gate
from raccoon.daemon.scheduling.passes import Passes
from raccoon.daemon.scheduling.requests import Requests


def install(core: Core) -> Gate:
    gate = Gate(core)
    Requests(core)
    Passes(core, gate)
    reservations.install(core)
    why.install(core, gate)
    return gate
