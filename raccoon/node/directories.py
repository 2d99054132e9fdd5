"""A job's two directories on this host: one with the files that Raccoon makes for it, and its scratch space.

Each has the same path on all the job's hosts, and those may share it, so finding it made or removed is no fault.
"""

import contextlib
import logging
import os
import pwd
import shutil
import stat

from raccoon.execution.records import LeaseRecord
from raccoon.execution.spool import PASS_THROUGH, DamagedFileError, Entry
from raccoon.model.errors import RaccoonError
from raccoon.model.text import to_bytes
from raccoon.node.hooks import HookRunner
from raccoon.node.threads import Threads
from raccoon.protocol import node_socket
from raccoon.protocol.leases import Grant, Lease, Orders
from raccoon.system.files import private

# Root needs no permissions, and must not follow a link that the user has just put in place of a file.
_REMOVE = '[ "$(id -u)" = 0 ] || chmod -R u+rwX -- "$1"; exec rm -rf --one-file-system -- "$1"'
log = logging.getLogger(__name__)


class JobDirectories:
    def __init__(self, home: str, threads: Threads, hooks: HookRunner) -> None:
        self._home, self._threads, self._hooks = home, threads, hooks

    def stand_in_lease(self, entry: Entry, node: str, scratch_setting: str) -> Lease:
        """Make up for a damaged lease, well enough to find the job's processes and remove its directories."""
        lease = Lease(entry.id, "", "", -1, -1, node, {}, node_socket.job_directory(self._home, entry.id))
        with contextlib.suppress(DamagedFileError, OSError):
            tag = entry.read_claim().tag
            scratch = node_socket.scratch_directory(scratch_setting, entry.id, tag)
            lease = lease._replace(tag=tag, scratch=scratch, uid=os.lstat(scratch).st_uid)
        return lease

    async def make(self, grant: Grant) -> Lease:
        """Check the user, and make the directories. Returns the lease, with the scratch directory that it got."""
        return await self._threads.call(_make, grant)

    async def remove(self, record: LeaseRecord) -> None:
        lease = record.lease
        if await self._threads.call(_remove_all_but_contents_of_scratch, record):
            seconds = (record.orders or Orders(0)).kill_seconds
            argv = ["/bin/sh", "-c", _REMOVE, "sh", lease.scratch]
            if failure := await self._hooks.run("removal", argv, seconds, {}):
                log.error("job %s: %s is left behind: %s", lease.job_id, lease.scratch, failure)


def _make(grant: Grant) -> Lease:
    lease = grant.lease
    if lease.node:
        _check_user(lease)
    for directory in (os.path.dirname(lease.directory), lease.directory):
        with contextlib.suppress(FileExistsError):
            os.mkdir(directory, PASS_THROUGH)
    for name, text in grant.files.items():
        path = f"{lease.directory}/{os.path.basename(name)}"
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)
        with contextlib.suppress(FileExistsError), open(path, "xb", opener=private) as file:
            file.write(to_bytes(text))
            os.fchmod(file.fileno(), 0o500)
            os.fchown(file.fileno(), lease.uid, -1)
    if not lease.cpus and not os.path.isdir(os.path.dirname(lease.scratch)):
        # The master's host is no compute node, so it need not have their scratch disk.
        lease = lease._replace(scratch=f"/tmp/{os.path.basename(lease.scratch)}")
    with contextlib.suppress(FileExistsError):
        os.mkdir(lease.scratch, 0o700)
    found = os.lstat(lease.scratch)
    if not stat.S_ISDIR(found.st_mode) or found.st_uid not in (lease.uid, os.geteuid()):
        raise RaccoonError(f"on {lease.host}, {lease.scratch} already belongs to someone else")
    os.chown(lease.scratch, lease.uid, lease.gid if os.geteuid() == 0 else -1, follow_symlinks=False)
    return lease


def _check_user(lease: Lease) -> None:
    try:
        uid = pwd.getpwnam(lease.user).pw_uid
    except KeyError:
        raise RaccoonError(f"{lease.node} has no user {lease.user}") from None
    if uid != lease.uid:
        raise RaccoonError(f"{lease.user} has uid {uid} on {lease.node}, not {lease.uid}")


def _remove_all_but_contents_of_scratch(record: LeaseRecord) -> bool:
    """Returns whether the scratch directory is still there, with files in it."""
    lease = record.lease
    if lease.directory:
        shutil.rmtree(lease.directory, ignore_errors=True)
    for link in record.inherited.links:
        with contextlib.suppress(OSError):
            os.unlink(link)
    try:
        # Its user may have put something else in its place.
        found = os.lstat(lease.scratch)
        if found.st_uid in (lease.uid, os.geteuid()):
            remove = os.rmdir if stat.S_ISDIR(found.st_mode) else os.unlink
            remove(lease.scratch)
    except OSError as error:
        return not isinstance(error, FileNotFoundError)
    return False
