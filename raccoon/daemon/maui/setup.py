"""Maui's configuration for an instance, with the accounts that it names. It needs no daemon."""

import os
import pwd
import socket

from raccoon.config.schema import Settings
from raccoon.config.values import HostPort
from raccoon.instance import Instance
from raccoon.model.errors import Fault, RaccoonError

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
