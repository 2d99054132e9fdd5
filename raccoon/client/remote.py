"""Reaching the master from another host: over SSH, as the user, so that its kernel names the caller. Internal."""

import os
import socket
import sys

from raccoon.instance import Instance
from raccoon.model.errors import Fault, RaccoonError
from raccoon.model.program import TAG_VARIABLE
from raccoon.protocol import node_socket, ssh

_GREETING_SECONDS = 60


def master_of(instance: Instance) -> str | None:
    """The host that runs the instance, unless this one does: RACCOON_MASTER, or the file `master` by the settings."""
    if instance.kind == "personal" and not os.environ.get("RACCOON_HOME"):
        return None
    name = os.environ.get(ssh.MASTER_VARIABLE, "")
    # A job keeps the variable that it started with, while the file names a master that has been replaced since.
    if (not name or TAG_VARIABLE in os.environ) and os.path.isfile(path := instance.settings_file.with_name("master")):
        name = path.read_text("utf-8-sig", "replace").strip()
    return name if name and name.split(".")[0].lower() != node_socket.host_name() else None


def connect(master: str, instance: Instance, timeout_seconds: float) -> socket.socket:
    """A socket that leads to the daemon's. Raises ConnectionRefusedError while the daemon is due back."""
    # Slow to import, and not needed on the master.
    import subprocess
    import tempfile

    line = ssh.module_line(sys.executable, "raccoon.protocol.relay", str(instance.home), "master")
    ours, theirs = socket.socketpair()
    with theirs, tempfile.TemporaryFile() as errors:
        try:
            # In its own session, so that it is still there to cancel a job after Ctrl-C.
            process = subprocess.Popen(
                ssh.command(master, line, reads_user_settings=TAG_VARIABLE not in os.environ),
                stdin=theirs.fileno(),
                stdout=theirs.fileno(),
                stderr=errors,
                start_new_session=True,
            )
        except OSError as error:
            ours.close()
            raise RaccoonError(f"cannot run ssh to reach {master}: {error.strerror}", Fault.UNREACHABLE) from None
        theirs.close()
        if _is_greeted(ours):
            ours.settimeout(timeout_seconds)
            return ours
        ours.close()
        try:
            status = process.wait(1)
        except subprocess.TimeoutExpired:
            process.kill()
            status = process.wait()
        if status == os.EX_TEMPFAIL:
            raise ConnectionRefusedError
        complaint = ssh.complaint(os.pread(errors.fileno(), 65536, 0))
    raise RaccoonError(f"cannot reach Raccoon on {master} over SSH: {complaint}; try `ssh {master}`", Fault.UNREACHABLE)


def _is_greeted(connection: socket.socket) -> bool:
    connection.settimeout(_GREETING_SECONDS)
    heard = b""
    try:
        # The daemon says nothing until it is asked, so nothing follows the greeting.
        while not heard.endswith(ssh.GREETING) and (data := connection.recv(65536)):
            heard = heard[-len(ssh.GREETING) :] + data
    except OSError:
        return False
    return heard.endswith(ssh.GREETING)
