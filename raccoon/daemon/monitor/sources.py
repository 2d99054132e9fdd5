"""Whom the daemon polls, and for which hosts each of them may speak."""

from collections import Counter
from pathlib import Path
from typing import NamedTuple

from raccoon.config.schema import Settings
from raccoon.config.values import HostPort


class Source(NamedTuple):
    address: HostPort | Path
    nodes: frozenset[str] = frozenset()  # whose own daemon it is; none for a mon or supermon server
    bare_name: str = ""  # the host's name when a reply gives none

    def __str__(self) -> str:
        return f"the node daemon at {self.address}" if self.nodes else f"the source {self.address}"

    @property
    def name_in_reasons(self) -> str:
        """Its name in a node's reason. It leaves out the node, so that nodes with one cause have one reason."""
        if self.nodes and isinstance(self.address, HostPort):
            return f"the node daemon on port {self.address.port}"
        return str(self)


def sources_of(settings: Settings, local_socket: Path) -> list[Source]:
    local = frozenset(name for entry in settings.nodes if entry.transport == "local" for name in entry.names)
    sources = [Source(local_socket, local)] if local else []
    sources += [
        Source(HostPort(name, settings.node_port), frozenset({name}))
        for entry in settings.nodes
        if entry.transport == "ssh"
        for name in entry.names
    ]
    servers = dict.fromkeys(settings.supermon.sources)
    per_host = Counter(host for host, _ in servers)
    for address in servers:
        name = address.host.replace(":", "-").lstrip("-")
        sources.append(Source(address, bare_name=name if per_host[address.host] == 1 else f"{name}-{address.port}"))
    return sources
