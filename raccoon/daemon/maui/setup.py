"""Maui's configuration for an instance, and what `raccoon check` says of Maui. Neither needs a daemon."""

import os
import pwd
import socket
from collections.abc import Iterator
from pathlib import Path

from raccoon.config.schema import Settings
from raccoon.config.values import HostPort
from raccoon.daemon.maui.peer import owner_of_peer
from raccoon.instance import Instance
from raccoon.model.errors import Fault, RaccoonError
from raccoon.wiki import limits

CLIENT_PORT = 42559  # Maui's own default
_TEMPLATE = """\
# maui.cfg for Raccoon. `raccoon config maui` prints it with an instance's own values.

# This machine's host name: Maui refuses "localhost".
SERVERHOST           {host}
# Maui listens on this port and the next, on every interface. maui-nftables.conf closes both to the network.
SERVERPORT           {client_port}
SERVERMODE           NORMAL
# The first is the account that Maui runs as, and must be Raccoon's wiki.user.
ADMIN1               {administrators}

RMCFG[raccoon]       TYPE=WIKI HOST={endpoint.host} PORT={endpoint.port} AUTHTYPE=CHECKSUM TIMEOUT=9
# One iteration a second.
RMPOLLINTERVAL       0

# Raccoon reports a job that cannot start as Hold, so Maui need never defer one.
DEFERTIME            0
# Raccoon enforces time limits. Maui would also cancel jobs whenever the clock jumps forward.
JOBMAXOVERRUN        -1
# Raccoon's word on a node's state is final.
NODESYNCTIME         0

# Wiki has no priority attribute, so Raccoon gives each job's place in its order as a request for disk.
QUEUETIMEWEIGHT      0
RESWEIGHT            1
DISKWEIGHT           1

BACKFILLPOLICY       FIRSTFIT
RESERVATIONPOLICY    CURRENTHIGHEST
NODEALLOCATIONPOLICY MINRESOURCE
# Reservations on one node, of which each running job takes one.
RESDEPTH             256
# How `mjobctl -s` and preemption stop a job; Wiki offers no other way.
PREEMPTPOLICY        SUSPEND

LOGFILE              maui.log
LOGFILEMAXSIZE       10000000
LOGLEVEL             1
"""
# What Raccoon relies on, and what happens without it.
_NEEDED = {
    "DEFERTIME": ("0", "one refused start delays a job for an hour"),
    "QUEUETIMEWEIGHT": ("0", "Maui does not keep to Raccoon's order"),
    "DISKWEIGHT": ("1", "Maui does not keep to Raccoon's order"),
}


def maui_uid(user: str | None) -> int:
    if user is None:
        return os.geteuid()
    try:
        return pwd.getpwnam(user).pw_uid
    except (KeyError, ValueError):
        raise RaccoonError(f"wiki.user: there is no user {user!r}; name the account that Maui runs as") from None


def account_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        message = f"Maui knows its administrators by name, and the daemon's uid {uid} has none; give it an account"
        raise RaccoonError(message, Fault.FORBIDDEN) from None


def render(host: str, administrators: list[str], endpoint: HostPort) -> str:
    names = " ".join(dict.fromkeys(administrators))
    return _TEMPLATE.format(host=host, client_port=CLIENT_PORT, administrators=names, endpoint=endpoint)


def config_text(instance: Instance, settings: Settings, endpoint: HostPort) -> str:
    # The daemon makes reservations as its own user, who owns its home.
    uid = instance.home.stat().st_uid if instance.home.exists() else 0 if instance.kind == "system" else os.geteuid()
    daemon_user = account_name(uid)
    return render(socket.gethostname(), [settings.wiki.user or daemon_user, daemon_user], endpoint)


def findings(instance: Instance, settings: Settings) -> Iterator[tuple[str, str]]:
    if settings.scheduler != "maui":
        return
    wiki = settings.wiki
    try:
        maui_uid(wiki.user)
    except RaccoonError as error:
        yield "error", str(error)
    if _kernel_names_peers():
        yield "ok", f"the Wiki socket serves only {wiki.user or 'the user who runs the daemon'}"
    else:
        yield "error", "the kernel does not say who owns a TCP connection, so Maui is refused; load module tcp_diag"
    if (count := sum(len(entry.names) for entry in settings.nodes)) > limits.NODES:
        yield "warning", f"Maui takes {limits.NODES:,} of the {count:,} nodes; the rest get no jobs"
    if wiki.maui_prefix and not os.access(Path(wiki.maui_prefix, "bin", "setres"), os.X_OK):
        yield (
            "error",
            f"wiki.maui_prefix: cannot run {wiki.maui_prefix}/bin/setres; name the folder Maui is installed in",
        )
    port = CLIENT_PORT
    if folder := wiki.maui_home or wiki.maui_prefix:
        path = Path(folder, "maui.cfg")
        try:
            values = _read_cfg(path)
        except OSError as error:
            if wiki.maui_home:
                yield "warning", f"wiki.maui_home: cannot read {path}: {error.strerror}"
        else:
            port = int(text) if (text := values.get("SERVERPORT", "")).isdecimal() else port
            for key, (wanted, otherwise) in _NEEDED.items():
                if key not in values or values[key].lstrip("0:") != wanted.lstrip("0"):
                    yield "warning", f"{path} lacks `{key} {wanted}`, so {otherwise}; see `raccoon config maui`"
    yield (
        "warning",
        f"whoever reaches Maui's ports {port} and {port + 1} can have it start, suspend or cancel any job. "
        "conf/maui-nftables.conf closes them to the network; users of this machine can still reach them",
    )


def _read_cfg(path: Path) -> dict[str, str]:
    lines = (line.partition("#")[0].split() for line in path.read_text("utf-8", "replace").splitlines())
    return {words[0]: words[1] for words in lines if len(words) > 1}


def _kernel_names_peers() -> bool:
    try:
        with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()) as client:
            return owner_of_peer(client.getsockname(), server.getsockname()) == os.geteuid()
    except OSError:
        return False
