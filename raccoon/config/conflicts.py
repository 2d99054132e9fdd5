"""Keys that are each valid, but contradict one another."""

import itertools
import re
from collections.abc import Iterator

from raccoon.config.policy_conflicts import policy_conflicts
from raccoon.config.schema import Settings
from raccoon.config.shapes import Conflict
from raccoon.config.values import HostPort

_EVERY_INTERFACE = {"0.0.0.0", "::"}


def conflicts(settings: Settings) -> Iterator[Conflict]:
    yield from _repeated_nodes(settings)
    yield from _shared_ports(settings)
    yield from policy_conflicts(settings)
    defaults = [name for name, queue in settings.queues.items() if queue.default]
    for name in defaults[1:]:
        cause = f"only one queue can be the default, and {defaults[0]} already is"
        yield ("queues", name, "default"), cause, ("queues", defaults[0], "default")


def _repeated_nodes(settings: Settings) -> Iterator[Conflict]:
    seen: dict[str | int, tuple[int, str]] = {}
    for position, entry in enumerate(settings.nodes):
        clash = None
        for name in entry.names:
            # n1 and n01 would both be node number 1.
            identity = int(name[1:]) if re.fullmatch("n[0-9]+", name) else name.lower()
            if (earlier := seen.setdefault(identity, (position, name))) != (position, name):
                clash = clash or (name, *earlier)
        if clash:
            name, first_position, first_name = clash
            cause = f"node {name} is listed twice" + (f", once as {first_name}" if first_name != name else "")
            yield ("nodes", position, "names"), cause, ("nodes", first_position, "names")


def listeners(settings: Settings) -> dict[str, HostPort]:
    """The configured addresses that the daemon will open, by section."""
    return {
        name: address
        for name, section in settings
        if (address := getattr(section, "listen", None)) and (name != "wiki" or settings.scheduler == "maui")
    }


def _shared_ports(settings: Settings) -> Iterator[Conflict]:
    # Defaults first, so that the fault is given at a key that the file has.
    ordered = sorted(listeners(settings).items(), key=lambda entry: entry[0] in settings.model_fields_set)
    for (other, first), (name, second) in itertools.combinations(ordered, 2):
        overlap = first.host == second.host or {first.host, second.host} & _EVERY_INTERFACE
        if overlap and first.port == second.port != 0:
            yield (name, "listen"), f"port {first.port} is taken by {other}.listen", (other, "listen")
