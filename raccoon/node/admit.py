"""The PAM account check that keeps users off nodes where they have no job."""

import os
import pwd
import time

from raccoon.instance import Instance
from raccoon.model.errors import Fault, RaccoonError
from raccoon.protocol import node_socket
from raccoon.protocol.ssh import CONNECTION_VARIABLE

# Long enough for a restart of the node daemon, and shorter than bpsh waits for a login.
_RETRY_SECONDS = 15
_PAUSE_SECONDS = 0.2


def admit(instance: Instance) -> None:
    """Return if the user who is logging in may, and otherwise refuse."""
    try:
        uid = pwd.getpwnam(os.environ["PAM_USER"]).pw_uid
    except KeyError:
        raise RaccoonError("PAM_USER does not name a user; --admit is for pam_exec") from None
    if uid == 0:
        return
    folder = node_socket.folder(str(instance.home), local=False)
    connection = os.environ.get(CONNECTION_VARIABLE, "")
    deadline = time.monotonic() + _RETRY_SECONDS
    while True:
        try:
            answer = node_socket.ask(folder, {"op": "admit", "uid": uid, "connection": connection})
        except OSError:
            if time.monotonic() > deadline:
                raise RaccoonError("this node's daemon is not running, so only root may log in") from None
            time.sleep(_PAUSE_SECONDS)
            continue
        if answer:
            raise RaccoonError(answer.get("error", "the node daemon is busy; try again"), Fault.FORBIDDEN)
        return
