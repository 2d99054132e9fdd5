"""Running a crash campaign: users work on the SSH cluster while faults strike it, and then the evidence is gathered."""

import contextlib
import email
import email.policy
import random
import re
import subprocess
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import psutil

from raccoon.client import Client, RaccoonError
from tools import cluster as namespaces
from tools.crash.evidence import Evidence, Kind, Mail
from tools.crash.faults import NODE_TIMEOUT_SECONDS, Injector, plan
from tools.crash.users import PATIENCE_SECONDS, User, Workplace

_NODES = 4
_NODE_WITH_DISK = "n3"
_SETTINGS = f"""
nodes: [{{names: 'n[0-{_NODES - 1}]', cpus: 6}}]
node_timeout: {NODE_TIMEOUT_SECONDS}s
kill_grace: 1s
supermon: {{interval: 1s}}
"""
# The file appears whole or not at all, whenever the power goes.
_SENDMAIL = '#!/bin/sh\nfile=$(mktemp -p {mails}) && cat > "$file" && mv "$file" "$file.eml"\n'
_SECONDS_PER_FAULT = 0.72
# A fault that has no victim waits, and this many kinds may be tried ahead of it.
_KINDS_TRIED = 4
_VICTIM_SECONDS = 45
_SETTLE_SECONDS = 60
_HOME = namespaces.HOME[1:]
_LEFTOVER_DIRECTORIES = {
    "spool entry": (f"{_HOME}/spool/*", f"{_HOME}/hosts/*/spool/*"),
    "job directory": (f"{_HOME}/jobs/*",),
    "scratch directory": ("tmp/raccoon-job-*",),
}


def run(
    faults: int, seed: int, kinds: Iterable[Kind] = Kind, on_fault: Callable[[], object] = lambda: None
) -> Evidence:
    """Raise a cluster, run a campaign on it, and take it down. The seed fixes the choices but not the timing."""
    chance = random.Random(seed)
    with namespaces.Cluster(_NODES, disks=[_NODE_WITH_DISK]) as cluster:
        return _Campaign(cluster, seed, chance).run(plan(faults, kinds, chance), on_fault)


class _Campaign:
    def __init__(self, cluster: namespaces.Cluster, seed: int, chance: random.Random) -> None:
        self._cluster, self._chance = cluster, chance
        self._workplace = Workplace(cluster.folder / "work")
        self._users = [User(name, cluster.master, self._workplace, seed) for name in namespaces.IDS]
        self._injector = Injector(cluster, chance, before_power_off=self._save_diskless_logs)
        self._mail_directory = cluster.folder / "mails"
        self._logs: dict[str, str] = {}
        self._mishaps: list[str] = []

    def run(self, planned: list[Kind], on_fault: Callable[[], object]) -> Evidence:
        self._mail_directory.mkdir()
        sendmail = self._cluster.folder / "sendmail"
        sendmail.write_text(_SENDMAIL.format(mails=self._mail_directory))
        sendmail.chmod(0o755)
        self._cluster.up(f"{_SETTINGS}mail: {{sendmail: {sendmail}}}\n")
        stopping = threading.Event()
        with Client(self._cluster.master.disk, retry_seconds=PATIENCE_SECONDS) as client:
            self._run_a_job_on_every_node(client)
            with ThreadPoolExecutor(len(self._users)) as pool:
                working = [pool.submit(user.work, stopping) for user in self._users]
                try:
                    with contextlib.closing(self._injector):
                        self._inject(planned, working, on_fault)
                finally:
                    stopping.set()
            self._mishaps += [f"a user gave up: {error!r}" for user in working if (error := user.exception())]
            try:
                self._settle(client)
                jobs, nodes = [client.job(job["id"]) for job in client.jobs(since=0)], client.nodes()
            except RaccoonError as error:
                self._mishaps.append(f"the master cannot list its jobs: {error}")
                jobs, nodes = [], []
        return self._gather(jobs, nodes)

    def _inject(self, planned: list[Kind], working: list[Future[None]], on_fault: Callable[[], object]) -> None:
        # By a timetable, so that time spent waiting for a victim is made up for.
        due_at = last_at = time.monotonic()
        while planned and not any(user.done() for user in working):
            time.sleep(max(0.1, due_at - time.monotonic()))
            if kind := next(filter(self._injector.inject, list(dict.fromkeys(planned))[:_KINDS_TRIED]), None):
                planned.remove(kind)
                on_fault()
                last_at = time.monotonic()
                due_at += self._chance.uniform(0, 2 * _SECONDS_PER_FAULT)
            elif time.monotonic() - last_at > _VICTIM_SECONDS:
                break
        self._mishaps += [f"{count} faults of kind {kind} were never made" for kind, count in Counter(planned).items()]

    def _run_a_job_on_every_node(self, client: Client) -> None:
        self._users[0].submit_to_every_node(_NODES)
        _wait_until(lambda: not client.jobs(), _SETTLE_SECONDS)

    def _settle(self, client: Client) -> None:
        """Wait for the cluster to become idle, whole and clean. What does not is left for the checker to report."""
        self._injector.restart_dead_daemons()
        if _wait_until(lambda: not client.jobs() and all(node["state"] == "up" for node in client.nodes())):
            # Mail goes in order, so a message that is repeated arrives before this job's.
            self._run_a_job_on_every_node(client)
        ended = {job["id"] for job in client.jobs(since=0)} - {job["id"] for job in client.jobs()}
        _wait_until(lambda: ended <= {mail.job_id for mail in self._mails()}, _SETTLE_SECONDS / 2)
        _wait_until(lambda: not any(leftovers(self._cluster)), _SETTLE_SECONDS / 2)
        self._injector.restart_dead_daemons()

    def _gather(self, jobs: list[dict[str, Any]], nodes: list[dict[str, Any]]) -> Evidence:
        health = subprocess.run(
            [*self._cluster.master.prefix(), "raccoon", "status"],
            env={"PATH": namespaces.PATH},
            capture_output=True,
            text=True,
        )
        for host in self._cluster.hosts.values():
            self._save_logs(host, "last")
        self._logs |= {path.name: path.read_text(errors="replace") for path in self._cluster.folder.glob("logs/*")}
        return Evidence(
            node_timeout_seconds=NODE_TIMEOUT_SECONDS,
            faults=self._injector.faults,
            submissions=[submission for user in self._users for submission in user.submissions],
            jobs=jobs,
            runs=self._workplace.runs(),
            stdout=self._workplace.output("out"),
            stderr=self._workplace.output("err"),
            mails=self._mails(),
            nodes=nodes,
            health_complaint=f"{health.stdout}{health.stderr}".strip() if health.returncode else "",
            leftovers=list(leftovers(self._cluster)),
            logs=self._logs,
            mishaps=[*self._mishaps, *self._injector.mishaps, *(text for u in self._users for text in u.mishaps)],
        )

    def _save_diskless_logs(self, host: namespaces.Host) -> None:
        if not host.disk:
            self._save_logs(host, f"until-{time.time():.0f}")

    def _save_logs(self, host: namespaces.Host, label: str) -> None:
        home = host.root / _HOME
        for pattern in ("logs/*.log*", "hosts/*/*.log*", "hosts/*/logs/*.log*", "hosts/*/spool/*.log*"):
            for path in home.glob(pattern):
                name = "-".join((host.name, label, *path.relative_to(home).parts))
                self._logs[name] = path.read_text(errors="replace")

    def _mails(self) -> list[Mail]:
        mails = []
        for path in self._mail_directory.glob("*.eml"):
            message = email.message_from_bytes(path.read_bytes(), policy=email.policy.default)
            if match := re.search(r"Job (\d+) \(.*\) (.*)", message["Subject"] or ""):
                mails.append(Mail(match[1], match[2], str(message["Message-ID"]), path.stat().st_mtime))
        return sorted(mails, key=lambda mail: mail.delivered_at)


def leftovers(cluster: namespaces.Cluster) -> Iterator[str]:
    """Yield every process and directory of a job that is still on any host."""
    for name, host in cluster.hosts.items():
        for process in host.processes():
            with contextlib.suppress(psutil.Error):
                if process.uids().real in namespaces.IDS.values() or process.name() in ("rc-shepherd", "rc-step"):
                    yield f"a process is left on {name}: {process.name()}: {' '.join(process.cmdline())}"
        for what, patterns in _LEFTOVER_DIRECTORIES.items():
            for path in (path for pattern in patterns for path in host.root.glob(pattern)):
                if path.is_dir():
                    yield f"a {what} is left on {name}: /{path.relative_to(host.root)}"


def _wait_until(condition: Callable[[], object], seconds: float = _SETTLE_SECONDS) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.2)
    return True
