"""The links to all the node daemons, and what they say of their nodes. Belongs to the wiki thread."""

import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Protocol

from raccoon.daemon.core import Core
from raccoon.daemon.nodes.inventory import LinkState
from raccoon.daemon.nodes.link import BEATS_PER_TIMEOUT, Leftover, Link
from raccoon.daemon.nodes.transports import Transport, transport_to
from raccoon.daemon.worker import Timer
from raccoon.model.job import MASTER_HOST
from raccoon.model.node import NodeFacts
from raccoon.model.reason import Code, Reason
from raccoon.model.states import State
from raccoon.model.text import counted, printable
from raccoon.protocol.leases import Ending, Hello, Holding, Phase, Report
from raccoon.protocol.node_socket import Message
from raccoon.protocol.records import from_json, to_json

_ALREADY_CLEAN = Ending(State.FAILED, Reason(Code.OTHER, "it had ended"), ordered=True)
log = logging.getLogger(__name__)


class LinkListener(Protocol):
    """Whoever looks after the leases."""

    def known_leases(self, link: Link) -> dict[str, float]:
        """Give the submission time of each lease that needs no introduction from this host."""

    def on_hello(self, link: Link, hello: Hello) -> None: ...

    def on_report(self, link: Link, report: Report) -> None: ...

    def on_link_change(self, link: Link) -> None: ...


class Links:
    listener: LinkListener

    def __init__(self, core: Core, make_transport: Callable[[Core, str], Transport] = transport_to) -> None:
        self._core, self._make_transport = core, make_transport
        self._links: dict[str, Link] = {}  # by host
        self._timer: Timer | None = None
        core.inventory.on_facts.append(self._on_facts)
        core.inventory.on_configure.append(self._configure)
        core.inventory.on_powered_off.append(self._on_powered_off)
        core.wiki.post(self._configure)
        core.reactor.addSystemEventTrigger("before", "shutdown", core.wiki.post, self._close)

    def to_host(self, host: str) -> Link:
        """Give the link to a real node, or to MASTER_HOST."""
        if host not in self._links:
            name = "the master" if host == MASTER_HOST else host
            self._links[host] = Link(self._core, name, self._make_transport(self._core, host), self)
            self._core.wiki.post(self._links[host].connect)
        return self._links[host]

    def to_node(self, name: str) -> Link | None:
        """Give the link to a node's host. A node that has left the settings keeps its link while it has jobs."""
        if name in self._links:
            return self._links[name]
        node = self._core.inventory.nodes.get(name)
        return node and self.to_host(MASTER_HOST if node.transport == "local" else name)

    def greet_all(self) -> None:
        for link in self._links.values():
            link.greet()

    def forget(self, link: Link, lease_id: str, nodes: Collection[str], report: Report | None, ending: Ending) -> None:
        """Have a host drop a lease whose job's end is committed, and kill what may be left of it."""
        link.send({"op": "forget", "id": lease_id, "ending": to_json(ending)})
        if report is None or report.phase is not Phase.CLEAN:
            self._keep_leftover(link, lease_id, Leftover(nodes, is_given_up=True), report)

    def leave_alone(self, link: Link, holding: Holding, report: Report) -> None:
        """Let a job run out that cannot be taken over."""
        if report.phase is Phase.CLEAN:
            self.forget(link, holding.id, holding.nodes, report, _ALREADY_CLEAN)
        else:
            log.warning(
                "%s runs a job that is not this database's (lease %s); it is left to end", link.name, holding.id
            )
            self._keep_leftover(link, holding.id, Leftover(holding.nodes, is_given_up=False), report)

    def leftover_nodes(self, lease_id: str) -> list[str]:
        leftovers = (link.leftovers.get(lease_id) for link in self._links.values())
        return [node for leftover in leftovers if leftover for node in leftover.nodes]

    def _keep_leftover(self, link: Link, lease_id: str, leftover: Leftover, report: Report | None) -> None:
        link.leftovers[lease_id] = leftover
        if report is not None and report.stuck:
            self.note_stuck(link, lease_id, leftover.nodes, report.stuck)
        self._publish(link)

    def note_stuck(self, link: Link, lease_id: str, nodes: Collection[str], why: str) -> None:
        """Drain a stuck lease's nodes, and show it in the health check until it is clean."""
        job_id = lease_id.rpartition(".")[0]
        self._core.stuck.note(f"{link.name} {lease_id}", f"job {job_id} is stuck on {link.name}: {why}")
        self._core.wiki.post(self._core.inventory.drain, nodes, f"job {job_id} is stuck: {why}", replace=False)

    def clear_stuck(self, link: Link, lease_id: str) -> None:
        self._core.stuck.note(f"{link.name} {lease_id}", "")

    def _drop_leftovers(self, link: Link, lease_ids: Collection[str]) -> None:
        for lease_id in list(lease_ids):
            self.clear_stuck(link, lease_id)
            del link.leftovers[lease_id]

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
        for host, link in list(self._links.items()):
            if link.is_local or link.leases or (host in nodes and nodes[host].transport == "ssh"):
                link.greet()
            else:
                self._drop_leftovers(link, link.leftovers)
                self._links.pop(host).close()
        self.to_host(MASTER_HOST)

    def _on_facts(self, facts: Mapping[str, NodeFacts]) -> None:
        """A host that only a `mon` speaks for is not logged in to until it is given a job."""
        for name, fact in facts.items():
            node = self._core.inventory.nodes.get(name)
            if fact.up and fact.report and node is not None and node.transport == "ssh":
                self.to_host(name).connect()

    def _on_powered_off(self, names: Sequence[str]) -> None:
        for link in filter(None, map(self._links.get, names)):
            self._drop_leftovers(link, link.leftovers)
            self.listener.on_link_change(link)

    def _beat(self) -> None:
        """Look for silent nodes. If most have gone silent at once, the fault is taken for the master's own."""
        self._beat_later()
        links = list(self._links.values())
        in_reach = [link for link in links if not link.is_local and not link.is_lost]
        quiet = [link for link in in_reach if not link.is_answering]
        has_quiet_jobs = any(link.leases and link.name not in self._core.inventory.powered_off for link in quiet)
        is_cut_off = has_quiet_jobs and 2 * len(quiet) > len(in_reach)
        for link in links:
            # An idle node is asked only when another is quiet, to tell which of the two cases it is.
            if link.leases or not link.is_up or not link.is_answering or has_quiet_jobs:
                link.beat(is_excused=is_cut_off or link.is_local or link.is_outdated)
        text = (
            f"{len(quiet)} of {counted(len(in_reach), 'node')} stopped answering at once, "
            "so the master may be cut off; their jobs are kept until they return or their leases expire. "
            "If they are really off, `raccoon drain NODES --powered-off` says so"
        )
        self._core.stuck.note("cut off", text if is_cut_off and any(link.is_silent for link in quiet) else "")

    def _beat_later(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer = self._core.wiki.later(self._core.settings.node_timeout / BEATS_PER_TIMEOUT, self._beat)

    def greeting(self, link: Link) -> Message:
        settings, ranges = self._core.settings, self._core.inventory.ranges
        names_by_range: dict[int, list[str]] = {}
        for name in self._nodes_of(link):
            names_by_range.setdefault(id(ranges[name]), []).append(name)
        nodes = [(names, settings.policy_of(ranges[names[0]]).to_json()) for names in names_by_range.values()]
        return {
            "op": "hello",
            "settings": {"nodes": nodes, "administrators": settings.administrators, "scratch": settings.scratch},
            "known": self.listener.known_leases(link),
        }

    def on_hello(self, link: Link, hello: Hello) -> None:
        link.unavailable = hello.unavailable or {}
        # A lease that was given up after the greeting was sent is not among the holdings, and is still being killed.
        unclean = {report.id for report in hello.reports if report.phase is not Phase.CLEAN}
        self._drop_leftovers(link, link.leftovers.keys() - unclean)
        self.listener.on_hello(link, hello)

    def on_message(self, link: Link, message: Message) -> None:
        if message["op"] == "report":
            self._on_report(link, from_json(Report, message))
        elif message["op"] == "drain" and message["node"] in self._nodes_of(link):
            self._core.inventory.drain([message["node"]], message["reason"], replace=False)
        elif message["op"] == "unavailable":
            link.unavailable = message["nodes"]
            self._publish(link)

    def _on_report(self, link: Link, report: Report) -> None:
        if (leftover := link.leftovers.get(report.id)) is None:
            self.listener.on_report(link, report)
            return
        if report.drain and report.drain[0] in leftover.nodes:
            self._core.wiki.post(self._core.inventory.drain, report.drain[:1], report.drain[1], replace=False)
        if report.phase is Phase.CLEAN:
            self._drop_leftovers(link, [report.id])
            self.forget(link, report.id, leftover.nodes, report, _ALREADY_CLEAN)
            self._publish(link)
        elif report.stuck:
            self.note_stuck(link, report.id, leftover.nodes, report.stuck)

    def on_change(self, link: Link) -> None:
        self._publish(link)
        if link.is_local:
            text = f"the master's own node daemon is out of reach: {link.trouble}; see logs/node.log"
            self._core.stuck.note("local", text if link.is_silent else "")
        self.listener.on_link_change(link)

    def _publish(self, link: Link) -> None:
        nodes = self._nodes_of(link)
        if link.is_up:
            busy = {node: left.is_given_up for left in link.leftovers.values() for node in left.nodes}
            states = {
                name: LinkState("", printable(link.unavailable.get(name, "")), _cleaning(busy.get(name)))
                for name in nodes
            }
            self._core.inventory.take_link_states(states)
        # A missing local daemon is started at once, so local nodes count as down only if it stays away.
        elif link.trouble and (link.is_silent or not link.is_local):
            trouble = link.trouble + ("; see logs/node.log" if link.is_local else "")
            self._core.inventory.take_link_states(dict.fromkeys(nodes, LinkState(trouble, None)))


def _cleaning(is_given_up: bool | None) -> str:
    if is_given_up is None:
        return ""
    return (
        "it is ending the processes of jobs that were given up" if is_given_up else "it runs a job of another database"
    )
