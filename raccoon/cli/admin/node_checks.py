"""The part of `raccoon check` that logs in to each real node, and names what it is missing."""

import contextlib
import json
import os
import pwd
import re
import shutil
import socket
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ClusterShell.Event import EventHandler
from ClusterShell.NodeSet import RESOLVER_NOGROUP, NodeSet
from ClusterShell.Task import task_self

from raccoon import __version__
from raccoon.cli.login_shell import allows_login
from raccoon.config.nodes import NodeRange
from raccoon.config.schema import Settings
from raccoon.instance import Instance
from raccoon.model.text import counted
from raccoon.node import probe
from raccoon.node_names import fold
from raccoon.protocol import ssh

Finding = tuple[str, str]  # "ok", "warning" or "error", and a sentence

_PROBE_SECONDS = 30
_PORTS_AT_ONCE = 64
_MOST_USERS = 200
_SKEW_SECONDS = 2
_SSH_FAILED = 255
_ORDINARY_UIDS = range(1000, 65534)


class _Answers(EventHandler):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.facts: dict[str, dict[str, Any]] = {}
        self.errors: dict[str, bytes] = {}
        self.statuses: dict[str, int] = {}

    def ev_read(self, worker: Any, node: str, sname: str, msg: bytes) -> None:
        if sname == "stderr":
            self.errors[node] = msg
        elif msg.startswith(b'{"version"'):
            facts = self.facts[node] = json.loads(msg)
            facts["skew"] = facts["time"] - time.time()

    def ev_hup(self, worker: Any, node: str, rc: int) -> None:
        self.statuses[node] = rc


def findings(instance: Instance, settings: Settings) -> Iterator[Finding]:
    ranges = {name: entry for entry in settings.nodes if entry.transport == "ssh" for name in entry.names}
    if not ranges:
        return
    if os.path.exists(instance.home) and os.geteuid() not in (0, instance.home.stat().st_uid):
        yield "warning", "the nodes were not checked, since that takes the daemon's own logins; run this as its user"
        return
    if shutil.which("ssh") is None:
        yield "error", "there is no ssh on this machine, so no node can be reached; install OpenSSH's client"
        return
    survey = _Survey(instance, settings, ranges)
    nodes_by_fault: dict[Finding, list[str]] = {}
    for name in ranges:
        for finding in survey.faults(name):
            nodes_by_fault.setdefault(finding, []).append(name)
    for (level, fault), names in nodes_by_fault.items():
        yield level, f"{fold(names)}: {fault}"
    if sound := ranges.keys() - {name for names in nodes_by_fault.values() for name in names}:
        yield "ok", f"{fold(sound)}: SSH, the node daemon, the version, uids, shared folders and the clock are right"
    if instance.serves_everyone:
        client = probe.effective_options("ssh", "-G", next(iter(ranges)))
        if "no" in (client.get("hostbasedauthentication"), client.get("enablesshkeysign")):
            yield "warning", "this machine's ssh does not offer host-based logins; install conf/ssh-raccoon.conf"


class _Survey:
    def __init__(self, instance: Instance, settings: Settings, ranges: dict[str, NodeRange]) -> None:
        self._settings, self._ranges, self._for_everyone = settings, ranges, instance.serves_everyone
        self._python = settings.node_python or sys.executable
        accounts = _accounts(instance)
        self._uids = {account.pw_name: account.pw_uid for account in accounts}
        self._folders = probe.fingerprints(account.pw_dir for account in accounts)
        questions = {
            "users": list(self._uids),
            "folders": list(self._folders),
            "programs": sorted({path for entry in settings.nodes for path in self._hooks(entry)}),
            "scratch": settings.scratch,
            "master": settings.master_name or socket.gethostname(),
            "for_everyone": self._for_everyone,
        }
        self._answers = _Answers()
        task = task_self()
        task.set_info("ssh_options", " ".join(f"-o{option}" for option in ssh.OPTIONS))
        task.run(
            ssh.module_line(self._python, "raccoon.node.probe", str(instance.home), json.dumps(questions)),
            nodes=NodeSet.fromlist(list(ranges), resolver=RESOLVER_NOGROUP),
            handler=self._answers,
            timeout=_PROBE_SECONDS,
            stderr=True,
            stdin=False,
            tree=False,
        )
        answered = list(self._answers.facts)
        with ThreadPoolExecutor(_PORTS_AT_ONCE) as pool:
            self._has_metrics = dict(zip(answered, pool.map(self._serves_metrics, answered), strict=True))

    def _hooks(self, entry: NodeRange) -> list[str]:
        hooks = entry.hooks or self._settings.hooks
        return [path for path in (hooks.prologue, hooks.epilogue, hooks.health_check) if path]

    def faults(self, name: str) -> Iterator[Finding]:
        facts = self._answers.facts.get(name)
        if facts is None:
            yield self._silence(name)
            return
        if facts["version"] != __version__:
            yield "error", f"Raccoon {facts['version']} is installed, not {__version__}; install the master's version"
        if facts["daemon"] is None:
            yield "error", "the node daemon is not running; `systemctl start raccoon-node` starts it"
        elif facts["daemon"] != facts["version"]:
            yield "warning", f"the node daemon is still version {facts['daemon']}; restart it, which harms no job"
        elif not self._has_metrics[name]:
            yield "error", f"port {self._settings.node_port} cannot be reached from the master; open it to the master"
        if users := [user for user, uid in self._uids.items() if facts["uids"].get(user) != uid]:
            yield "error", f"these users are missing or have another uid than on the master: {_some(users)}"
        if folders := [path for path, mark in self._folders.items() if facts["folders"].get(path) != mark]:
            yield (
                "warning",
                f"these folders are not shared with the master, so jobs will not find them: {_some(folders)}",
            )
        for path in set(facts["not_executable"]).intersection(self._hooks(self._ranges[name])):
            yield "error", f"the hook {path} is missing or not executable, which would drain the node"
        if not facts.get("has_scratch", True):
            yield (
                "error",
                f"the scratch directory {self._settings.scratch} is missing or not writable, so no job can start",
            )
        yield from self._clock_faults(name, facts)
        lacks = facts["ssh_lacks"]
        if self._for_everyone and not probe.knows_key_of(name):
            lacks = [*lacks, f"the master's {probe.KNOWN_HOSTS} has no key for it"]
        if lacks:
            yield "warning", f"host-based SSH is not set up: {', '.join(lacks)}; see docs/cluster.md"

    def _silence(self, name: str) -> Finding:
        status = self._answers.statuses.get(name)
        # Without the node's name and address, nodes that have the same fault share one line.
        own_name = rf"(?<=[ @])({re.escape(name)}(?=[ :]|$)|[0-9a-f.:]+(?= port ))"
        said = re.sub(own_name, "NODE", ssh.complaint(self._answers.errors.get(name, b"")))
        if status is None:
            return "error", f"no answer over SSH within {_PROBE_SECONDS} s"
        if status == _SSH_FAILED:
            return "error", f"cannot log in over SSH without a password: {said}; see docs/cluster.md"
        return "error", f"Raccoon is not installed for {self._python}: {said}; install it there, or set node_python"

    def _clock_faults(self, name: str, facts: dict[str, Any]) -> Iterator[Finding]:
        if abs(facts["skew"]) > _SKEW_SECONDS:
            side = "ahead of" if facts["skew"] > 0 else "behind"
            yield "warning", f"the clock is {counted(round(abs(facts['skew'])), 'second')} {side} the master's; run NTP"
        available = self._ranges[name].available
        if (
            available
            and available.hours
            and not available.timezone
            and facts["utc_offset"] != time.localtime().tm_gmtoff
        ):
            yield "warning", "the time zone is not the master's, so they disagree on its hours; set available.timezone"

    def _serves_metrics(self, name: str) -> bool:
        with contextlib.suppress(OSError), socket.create_connection((name, self._settings.node_port), timeout=2):
            return True
        return False


def _accounts(instance: Instance) -> list[pwd.struct_passwd]:
    """Those who may submit jobs."""
    if not instance.serves_everyone:
        return [account for account in pwd.getpwall() if account.pw_uid == os.geteuid()][:1]
    people = [user for user in pwd.getpwall() if user.pw_uid in _ORDINARY_UIDS and allows_login(user.pw_shell)]
    return people[:_MOST_USERS]


def _some(words: Sequence[str]) -> str:
    return ", ".join(words[:5]) + (f" and {len(words) - 5} more" if len(words) > 5 else "")
