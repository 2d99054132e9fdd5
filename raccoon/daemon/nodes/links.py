"""The links to all the node daemons, and what they say of their nodes. Belongs to the wiki thread."""

from collections.abc import Callable, Mapping, Sequence

from raccoon import __version__
from raccoon.daemon.core import Core
from raccoon.daemon.nodes.inventory import Standing
from raccoon.daemon.nodes.link import BEATS_PER_TIMEOUT, Link, LocalLink, SshLink
from raccoon.daemon.worker import Timer
from raccoon.model.lease import Report
from raccoon.model.node import NodeFacts
from raccoon.model.text import printable
from raccoon.protocol.node_socket import Message

_LOCAL = "the local nodes"


class Links:
    def __init__(
        self, core: Core, on_report: Callable[[Link, Report], None], on_change: Callable[[Link], None]
    ) -> None:
        self._core, self._on_report, self._on_change = core, on_report, on_change
        self._links: dict[str, Link] = {}
        self._timer: Timer | None = None
        core.inventory.on_facts.append(self._on_facts)
        core.inventory.on_configure.append(self._configure)
        core.wiki.post(self._configure)
        core.reactor.addSystemEventTrigger("before", "shutdown", core.wiki.post, self._close)

    def to(self, node: str) -> Link:
        """A node that has left the settings keeps its link for as long as it has jobs."""
        known = self._core.inventory.nodes.get(node)
        name = node if node in self._links or (known is not None and known.transport == "ssh") else _LOCAL
        if name not in self._links:
            kind = LocalLink if name == _LOCAL else SshLink
            self._links[name] = kind(self._core, name, self._greeting, self._take, self._changed)
            self._core.wiki.post(self._links[name].connect)
        return self._links[name]

    def _close(self) -> None:
        for link in self._links.values():
            link.close()

    def _nodes_of(self, link: Link) -> Sequence[str]:
        if link.is_local:
            return self._core.inventory.local_names
        return [link.name] if link.name in self._core.inventory.nodes else []

    def _configure(self) -> None:
        self._beat_later()
        nodes = self._core.inventory.nodes
        for name, link in list(self._links.items()):
            if link.leases or (self._nodes_of(link) and (link.is_local or nodes[name].transport == "ssh")):
                link.greet()
            else:
                self._links.pop(name).close()
        for name in self._core.inventory.local_names[:1]:
            self.to(name)

    def _on_facts(self, facts: Mapping[str, NodeFacts]) -> None:
        """A host that only a `mon` speaks for is not logged in to until it is given a job."""
        for name, fact in facts.items():
            node = self._core.inventory.nodes.get(name)
            if fact.up and fact.report and node is not None and node.transport == "ssh":
                self.to(name).connect()

    def _beat(self) -> None:
        self._beat_later()
        for link in list(self._links.values()):
            link.beat()

    def _beat_later(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer = self._core.wiki.later(self._core.settings.node_timeout / BEATS_PER_TIMEOUT, self._beat)

    def _greeting(self, link: Link) -> Message:
        settings, ranges = self._core.settings, self._core.inventory.ranges
        names_by_range: dict[int, list[str]] = {}
        for name in self._nodes_of(link):
            names_by_range.setdefault(id(ranges[name]), []).append(name)
        nodes = [(names, settings.policy_of(ranges[names[0]]).to_json()) for names in names_by_range.values()]
        return {
            "op": "configure",
            "version": __version__,
            "settings": {"nodes": nodes, "administrators": settings.administrators},
            "keep": list(link.leases),
        }

    def _take(self, link: Link, message: Message) -> None:
        inventory = self._core.inventory
        if message["op"] == "report":
            self._on_report(link, Report(**message["report"]))
        elif message["op"] == "drain" and message["node"] in self._nodes_of(link):
            inventory.drain([message["node"]], printable(message["reason"]), replace=False)
        elif message["op"] == "status":
            # Local nodes' processes are ended by their shepherds.
            unclean = message["orphans"] and not link.is_local
            trouble = "it is ending the processes of jobs that were given up" if unclean else ""
            claims = message["claims"]
            inventory.take_standings({name: Standing(trouble, claims.get(name, "")) for name in self._nodes_of(link)})

    def _changed(self, link: Link) -> None:
        # A missing local daemon is started at once, so local nodes count as down only if it stays away.
        if not link.is_up and (link.is_lost or not link.is_local):
            trouble = printable(link.trouble) + ("; see logs/node.log" if link.is_local else "")
            self._core.inventory.take_standings(dict.fromkeys(self._nodes_of(link), Standing(trouble, None)))
        self._on_change(link)
