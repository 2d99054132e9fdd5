"""The settings as the planner takes them."""

from collections.abc import Iterable, Mapping

from raccoon.config.schema import Settings
from raccoon.model.job import Job
from raccoon.model.node import Node
from raccoon.model.rules import StartRules
from raccoon.sched.cluster import Cluster
from raccoon.sched.line import Policy


def policy_for(settings: Settings) -> Policy:
    order = "fifo" if settings.scheduler == "maui" else settings.order
    return Policy(order, settings.backfill == "easy", settings.max_reservations)


def cluster_for(settings: Settings, nodes: Mapping[str, Node], rules: StartRules, active: Iterable[Job]) -> Cluster:
    # Maui counts processors itself, and never gives one out twice.
    share_factor = settings.share_factor if settings.scheduler == "builtin" else 1
    return Cluster(nodes, rules, active, share_factor, settings.kill_grace)
