"""What `raccoon check` looks at. An error keeps the daemon or its jobs from working; a warning deserves a look."""

import contextlib
import grp
import os
import pwd
import shutil
import smtplib
import socket
import stat
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import psutil

from raccoon.cli.admin import daemon_process, node_checks
from raccoon.cli.admin.node_checks import Finding
from raccoon.config.conflicts import listeners
from raccoon.config.loading import load_settings
from raccoon.config.mail import Mail
from raccoon.config.schema import Settings
from raccoon.daemon.maui import checks as maui_checks
from raccoon.instance import Instance
from raccoon.model.errors import RaccoonError
from raccoon.model.text import counted
from raccoon.model.units import format_size
from raccoon.store import database, outbox

_LOW_SPACE_BYTES = 256 * 1024 * 1024
_NETWORK_FILE_SYSTEMS = ("nfs", "nfs4", "cifs", "smb3", "lustre", "gpfs", "beegfs", "ceph", "fuse.sshfs")
_CONNECT_SECONDS = 5


def examine(instance: Instance) -> Iterator[Finding]:
    report = daemon_process.health_if_running(instance)
    yield _daemon(instance, report)
    yield from _folder(instance)
    yield from _database(instance)
    try:
        settings = load_settings(instance)
    except RaccoonError as error:
        yield from (("error", line) for line in str(error).split("\n"))
        return
    yield from _settings_file(instance, settings)
    yield from _ports(settings, report["endpoints"] if report else {})
    yield from _accounts(settings)
    yield from _shares(settings)
    yield from _filter(settings.filter.program)
    yield from _wrappers(settings)
    yield from _scratch(settings)
    yield _mailer(settings.mail)
    yield from maui_checks.findings(settings)
    yield from node_checks.findings(instance, settings)


def _daemon(instance: Instance, report: Mapping[str, Any] | None) -> Finding:
    if report and report["healthy"]:
        return "ok", f"the daemon in {instance.home} is running (pid {report['pid']})"
    if report or daemon_process.daemon_pid(instance) is not None:
        return "error", f"the daemon in {instance.home} is not well; see `raccoon status`"
    if os.path.exists(instance.up_marker):
        return "warning", f"the daemon in {instance.home} is not running, though `raccoon down` did not stop it"
    return "ok", f"no daemon is running in {instance.home}"


def _folder(instance: Instance) -> Iterator[Finding]:
    existing = next(path for path in (instance.home, *instance.home.parents) if os.path.exists(path)).resolve()
    if not existing.is_dir():
        yield "error", f"{existing} is not a folder"
        return
    if instance.kind != "system" and not os.path.exists(instance.lock_file) and not os.access(existing, os.W_OK):
        yield "error", f"you cannot write in {existing}; choose another folder with RACCOON_HOME"
    if os.statvfs(existing).f_flag & os.ST_RDONLY:
        yield "error", f"{existing} is on a read-only disk, so no job can be accepted"
    elif (free := shutil.disk_usage(existing).free) < _LOW_SPACE_BYTES:
        yield "warning" if free else "error", f"the disk of {existing} has only {format_size(free)} free"
    mounts = [mount for mount in psutil.disk_partitions(all=True) if existing.is_relative_to(mount.mountpoint)]
    kind = sorted(mounts, key=lambda mount: len(mount.mountpoint))[-1].fstype if mounts else ""
    if kind in _NETWORK_FILE_SYSTEMS:
        yield "warning", f"{existing} is on {kind}: use it from this machine alone, or set RACCOON_HOME to a local disk"
    elif kind == "tmpfs":
        yield "warning", f"{existing} is in memory (tmpfs), so a reboot loses every job"


def _database(instance: Instance) -> Iterator[Finding]:
    if not os.access(instance.database, os.R_OK):
        return
    try:
        with (
            contextlib.closing(database.open_for_reading(instance.database)) as db,
            database.storage_faults(f"cannot read {instance.database}"),
        ):
            database.verify(db, instance.database)
            waiting, trouble = outbox.backlog(db)
    except RaccoonError as error:
        yield "error", str(error)
        return
    yield "ok", f"{instance.database} is sound"
    if waiting:
        cause = f" ({trouble})" if trouble else ""
        yield "warning", f"the outbox holds {counted(waiting, 'message')}{cause}; `raccoon reload` tries again at once"


def _settings_file(instance: Instance, settings: Settings) -> Iterator[Finding]:
    path = instance.settings_file
    nodes = counted(sum(len(entry.names) for entry in settings.nodes), "node")
    summary = f"{nodes}, {counted(len(settings.queues), 'queue')}, scheduler {settings.scheduler}"
    if not path.exists():
        yield "ok", f"there is no {path}, so the defaults apply: {summary}"
        if strays := sorted(path.parent.glob("raccoon.yml")) + sorted(path.parent.glob("raccoon.yaml.txt")):
            yield "warning", f"{strays[0]} is not read; rename it to {path.name}"
        return
    yield "ok", f"{path} is valid: {summary}"
    if path.stat().st_mode & stat.S_IWOTH:
        yield "warning", f"anyone may change {path}, and so make themselves an administrator; run `chmod o-w` on it"


def _ports(settings: Settings, endpoints: Mapping[str, str | None]) -> Iterator[Finding]:
    own_ports = {int(address.rpartition(":")[2]) for address in endpoints.values() if address}
    for name, address in listeners(settings).items():
        if address.port and address.port not in own_ports:
            family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
            try:
                with socket.socket(family) as probe:
                    probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                    probe.bind(address)
            except OSError as error:
                yield "error", f"cannot listen on {address}: {error.strerror}; free it, or change {name}.listen"


def _accounts(settings: Settings) -> Iterator[Finding]:
    lists = {
        "administrators": settings.administrators,
        "users": tuple(settings.users),
        "groups": tuple(f"@{name}" for name in settings.groups),
        **{f"queues.{name}": queue.allow + queue.deny for name, queue in settings.queues.items()},
        **{f"projects.{name}": project.members for name, project in settings.projects.items()},
    }
    for key, names in lists.items():
        for name in names:
            try:
                grp.getgrnam(name[1:]) if name.startswith("@") else pwd.getpwnam(name)
            except (KeyError, ValueError):
                yield "warning", f"{key}: there is no {'group' if name.startswith('@') else 'user'} {name}"


def _shares(settings: Settings) -> Iterator[Finding]:
    if settings.facilities and (order := settings.order) not in ("bps", "fairshare"):
        yield "warning", f"the shares in `facilities` do not count under `order: {order}`; set bps or fairshare"


def _filter(program: str | None) -> Iterator[Finding]:
    if program is None:
        return
    if shutil.which(program) is None:
        yield "error", f"the filter {program} is not a program, so it would fail on every job; check its path and mode"
    elif os.stat(program).st_mode & stat.S_IWOTH:
        yield "warning", f"anyone may change the filter {program}, which runs as the daemon; run `chmod o-w` on it"


def _scratch(settings: Settings) -> Iterator[Finding]:
    has_local_nodes = any(entry.transport == "local" for entry in settings.nodes)
    if has_local_nodes and not os.path.isdir(settings.scratch):
        yield "error", f"the scratch directory {settings.scratch} is missing, so no job can start on the local nodes"


def _wrappers(settings: Settings) -> Iterator[Finding]:
    for wrapper in sorted(filter(None, set(map(settings.wrapper_for, settings.queues)))):
        if shutil.which(wrapper) is None:
            # A bare name is looked up on each job's own path, which may have it.
            level = "error" if Path(wrapper).is_absolute() else "warning"
            yield level, f"the wrapper {wrapper} is not a program here, so jobs that use it would fail"


def _mailer(mail: Mail) -> Finding:
    if not mail.enabled:
        return "ok", "mail is switched off"
    if mail.smtp:
        try:
            with smtplib.SMTP(*mail.smtp, local_hostname=socket.gethostname(), timeout=_CONNECT_SECONDS):
                return "ok", f"mail goes to the SMTP server at {mail.smtp}"
        except (OSError, UnicodeError) as error:
            return "warning", f"the SMTP server at {mail.smtp} does not answer ({error}); mail waits until it does"
    if (program := mail.find_sendmail()) is None:
        return "warning", "there is no sendmail, so users get no mail; install one, or set mail.smtp"
    if shutil.which(program) is None:
        return "warning", f"mail.sendmail: {program} is not a program; mail waits until it is"
    return "ok", f"mail goes to {program}"
