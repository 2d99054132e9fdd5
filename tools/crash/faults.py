"""Doing harm to a cluster: killing its processes with signal 9, rebooting its hosts, and cutting them off.

A fault that takes time runs in a thread of its own, so faults overlap. It holds the parts of its host that it needs,
and puts them right before it ends. Only processes inside the cluster's own namespaces are ever signalled.
"""

import contextlib
import functools
import os
import random
import re
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from enum import Enum, auto
from typing import NamedTuple, assert_never

import psutil

from raccoon.client import Client, RaccoonError
from tools import cluster as namespaces
from tools.crash.evidence import Fault, Kind

NODE_TIMEOUT_SECONDS = 6
# In a thousand faults. The slow kinds are rare, yet each comes three dozen times in 2,000.
WEIGHTS = {
    Kind.MASTER_DAEMON: 100,
    Kind.LAUNCHER: 340,
    Kind.SHEPHERD: 200,
    Kind.NODE_DAEMON: 140,
    Kind.LOCAL_NODE_DAEMON: 60,
    Kind.DISKLESS_NODE_REBOOT: 30,
    Kind.DISK_NODE_REBOOT: 20,
    Kind.MASTER_REBOOT: 24,
    Kind.SHORT_NODE_PARTITION: 28,
    Kind.LONG_NODE_PARTITION: 20,
    Kind.SHORT_MASTER_PARTITION: 20,
    Kind.LONG_MASTER_PARTITION: 18,
}
_SHORT_SECONDS = (0.3, NODE_TIMEOUT_SECONDS / 3)
_LONG_SECONDS = (NODE_TIMEOUT_SECONDS + 1.5, NODE_TIMEOUT_SECONDS + 3.5)
_RETURN_SECONDS = 60
_SPOOL_ENTRY = re.compile(r"/spool/(\d+)\.\d+(?:/|$| )")


def plan(count: int, kinds: Iterable[Kind], chance: random.Random) -> list[Kind]:
    """Return `count` faults in random order: each kind once, as far as there is room, and the rest by weight."""
    kinds = list(kinds)
    total = sum(WEIGHTS[kind] for kind in kinds)
    planned = [kind for kind in kinds for _ in range(max(1, count * WEIGHTS[kind] // total))]
    planned += chance.choices(kinds, [WEIGHTS[kind] for kind in kinds], k=max(0, count - len(planned)))
    while len(planned) > count:
        planned.remove(max(kinds, key=planned.count))
    chance.shuffle(planned)
    return planned


def daemon_of(host: namespaces.Host) -> tuple[str, str]:
    return "raccoon", "serve" if host.name == "master" else "node"


class _Part(Enum):
    DAEMON = auto()
    LOCAL_NODE_DAEMON = auto()
    CABLE = auto()


class _InProgress(NamedTuple):
    host: namespaces.Host
    parts: set[_Part]
    future: Future[None]


class Injector:
    """Belongs to one thread, which makes every choice."""

    def __init__(
        self, cluster: namespaces.Cluster, chance: random.Random, before_power_off: Callable[[namespaces.Host], None]
    ) -> None:
        self._cluster, self._chance, self._before_power_off = cluster, chance, before_power_off
        self._pool = ThreadPoolExecutor(len(cluster.hosts) * len(_Part))
        self._in_progress: list[_InProgress] = []
        self.faults: list[Fault] = []
        self.mishaps: list[str] = []

    def inject(self, kind: Kind) -> bool:
        """Begin one fault. Returns False if it has no victim at the moment."""
        self._forget_finished()
        self.restart_dead_daemons()
        master = [self._cluster.master]
        nodes = [self._cluster.hosts[name] for name in self._cluster.node_names]
        match kind:
            case Kind.LAUNCHER:
                return self._kill_any(kind, "rc-launcher")
            case Kind.SHEPHERD:
                return self._kill_any(kind, "rc-shepherd")
            case Kind.MASTER_DAEMON:
                # Sometimes the next fault may hit a daemon that is still starting.
                return self._begin(kind, master, {_Part.DAEMON}, self._kill_daemon, self._chance.random() < 0.85)
            case Kind.NODE_DAEMON:
                return self._begin(kind, nodes, {_Part.DAEMON}, self._kill_daemon, True)
            case Kind.LOCAL_NODE_DAEMON:
                return self._kill_local_node_daemon()
            case Kind.DISKLESS_NODE_REBOOT:
                return self._begin_reboot(kind, [node for node in nodes if not node.disk])
            case Kind.DISK_NODE_REBOOT:
                return self._begin_reboot(kind, [node for node in nodes if node.disk])
            case Kind.MASTER_REBOOT:
                return self._begin_reboot(kind, master)
            case Kind.SHORT_NODE_PARTITION:
                return self._begin_partition(kind, nodes, _SHORT_SECONDS)
            case Kind.LONG_NODE_PARTITION:
                return self._begin_partition(kind, nodes, _LONG_SECONDS)
            case Kind.SHORT_MASTER_PARTITION:
                return self._begin_partition(kind, master, _SHORT_SECONDS)
            case Kind.LONG_MASTER_PARTITION:
                return self._begin_partition(kind, master, _LONG_SECONDS)
            case _:
                assert_never(kind)

    def close(self) -> None:
        """Wait until every fault is over."""
        self._pool.shutdown()
        self._forget_finished()
        self.faults.sort(key=lambda fault: fault.began_at)

    def restart_dead_daemons(self) -> None:
        """Start again, as systemd would, any daemon that ended though no fault touched it."""
        for host in self._cluster.hosts.values():
            if self._is_free(host, {_Part.DAEMON}) and not host.is_running(*daemon_of(host)):
                self.mishaps.append(f"the daemon on {host.name} ended by itself, before {time.time():.3f}")
                host.start(*daemon_of(host))

    def _forget_finished(self) -> None:
        for entry in [entry for entry in self._in_progress if entry.future.done()]:
            self._in_progress.remove(entry)
            entry.future.result()

    def _is_free(self, host: namespaces.Host, parts: set[_Part]) -> bool:
        return not any(entry.host is host and entry.parts & parts for entry in self._in_progress)

    def _begin(
        self, kind: Kind, hosts: list[namespaces.Host], parts: set[_Part], act: Callable[..., None], *arguments: object
    ) -> bool:
        free = [host for host in hosts if self._is_free(host, parts)]
        if not free:
            return False
        host = self._chance.choice(free)
        future = self._pool.submit(self._record, kind, host, functools.partial(act, host, *arguments))
        self._in_progress.append(_InProgress(host, parts, future))
        return True

    def _record(self, kind: Kind, host: namespaces.Host, act: Callable[[], None]) -> None:
        began_at = time.time()
        try:
            act()
        finally:
            self.faults.append(Fault(kind, host.name, began_at, time.time()))

    def _kill_any(self, kind: Kind, name: str) -> bool:
        victims = [(host, process) for host in self._cluster.hosts.values() for process in _named(host, name)]
        if not victims:
            return False
        host, process = self._chance.choice(victims)
        began_at = time.time()
        try:
            job_ids = _stop_and_identify(process) if kind is Kind.SHEPHERD else ()
            process.kill()
        except psutil.NoSuchProcess:
            return False
        self.faults.append(Fault(kind, host.name, began_at, time.time(), job_ids))
        return True

    def _kill_daemon(self, host: namespaces.Host, awaits_return: bool) -> None:
        host.kill(*daemon_of(host))
        host.start(*daemon_of(host))
        if awaits_return:
            self._await_daemon(host)

    def _kill_local_node_daemon(self) -> bool:
        master = self._cluster.master
        if not (running := _named(master, "rc-node")):
            return False
        return self._begin(Kind.LOCAL_NODE_DAEMON, [master], {_Part.LOCAL_NODE_DAEMON}, self._kill_local, running[0])

    def _kill_local(self, master: namespaces.Host, victim: psutil.Process) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            victim.kill()
        self._await(lambda: set(_named(master, "rc-node")) - {victim}, "the master's local node daemon")

    def _begin_reboot(self, kind: Kind, hosts: list[namespaces.Host]) -> bool:
        off_seconds = self._chance.uniform(*(_LONG_SECONDS if self._chance.random() < 0.15 else (0, 1)))
        is_silent = self._chance.random() < 0.5
        return self._begin(kind, hosts, {_Part.DAEMON, _Part.CABLE}, self._reboot, off_seconds, is_silent)

    def _reboot(self, host: namespaces.Host, off_seconds: float, is_silent: bool) -> None:
        """A power cut is silent. Otherwise the host's connections are closed, as when it is shut down."""
        self._before_power_off(host)
        if is_silent:
            self._cluster.unplug(host.name)
        host.power_off()
        time.sleep(off_seconds)
        self._cluster.power_on(host.name)
        self._await_daemon(host)

    def _begin_partition(self, kind: Kind, hosts: list[namespaces.Host], seconds: tuple[float, float]) -> bool:
        return self._begin(kind, hosts, {_Part.CABLE}, self._partition, self._chance.uniform(*seconds))

    def _partition(self, host: namespaces.Host, seconds: float) -> None:
        self._cluster.cut_off(host.name)
        time.sleep(seconds)
        self._cluster.reconnect(host.name)

    def _await_daemon(self, host: namespaces.Host) -> None:
        is_back = _answers if host is self._cluster.master else functools.partial(_named, name="rc-node")
        self._await(lambda: is_back(host) or not host.is_running(*daemon_of(host)), f"the daemon on {host.name}")

    def _await(self, is_back: Callable[[], object], what: str) -> None:
        deadline = time.monotonic() + _RETURN_SECONDS
        while not is_back():
            if time.monotonic() > deadline:
                self.mishaps.append(f"{what} was not back within {_RETURN_SECONDS} s, at {time.time():.3f}")
                return
            time.sleep(0.1)


def _answers(master: namespaces.Host) -> bool:
    with contextlib.suppress(RaccoonError), Client(master.disk, retry_seconds=0) as client:
        return bool(client.status())
    return False


def _named(host: namespaces.Host, name: str) -> list[psutil.Process]:
    """Return a host's processes of one name, the oldest first, since a child bears its parent's name for a moment."""
    found = []
    for process in host.processes():
        with contextlib.suppress(psutil.Error):
            if process.name() == name:
                found.append((process.create_time(), process.pid, process))
    return [process for _, _, process in sorted(found)]


def _stop_and_identify(shepherd: psutil.Process) -> tuple[str, ...]:
    """Return the ids of the jobs whose spool entries a shepherd has open. It is stopped, so that they stay its."""
    shepherd.suspend()
    deadline = time.monotonic() + 1
    while shepherd.status() not in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE) and time.monotonic() < deadline:
        time.sleep(0.002)
    paths = []
    with contextlib.suppress(OSError):
        paths = [os.readlink(entry.path) for entry in os.scandir(f"/proc/{shepherd.pid}/fd")]
    if shepherd.status() == psutil.STATUS_ZOMBIE:
        raise psutil.ZombieProcess(shepherd.pid)
    return tuple(sorted({match[1] for path in paths if (match := _SPOOL_ENTRY.search(path))}))
