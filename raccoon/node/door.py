"""What any user may ask of the node daemon: to run a step, to log in, and how the daemon is."""

import contextlib
import grp
import os
import pwd
from collections.abc import Callable, Collection

from raccoon.model.errors import Fault, RaccoonError
from raccoon.node import members
from raccoon.node.keeper import Keeper
from raccoon.node.lease import Lease
from raccoon.protocol.node_socket import Message
from raccoon.system import processes
from raccoon.system.sockets import Peer

MAX_STEPS_PER_LEASE = 10_000


def is_operator(uid: int) -> bool:
    """Whether this user may give the daemon orders."""
    return uid in (0, os.geteuid())


class Door:
    def __init__(self, keeper: Keeper, local: bool, on_login: Callable[[], None]) -> None:
        self._keeper, self._local, self._on_login = keeper, local, on_login
        self.administrators: Collection[str] = ()

    def enter(self, peer: Peer, message: Message) -> Message:
        """Make the calling step, and so all that it starts, part of a lease."""
        node = str(message["node"])
        if not message["lease"] and self._is_administrator(peer.uid):
            return {}
        lease = self._lease_for(peer.uid, str(message["lease"]), node)
        if lease is None or lease.must_freeze:
            return {"wait": True}
        step = processes.inspect(peer.pid)
        if step is None or len(lease.steps) >= MAX_STEPS_PER_LEASE:
            raise RaccoonError(f"the job is at the limit of {MAX_STEPS_PER_LEASE:,} commands at once", Fault.OVER_LIMIT)
        lease.steps.setdefault(step.key, 0.0)
        is_first, lease.is_used = not lease.is_used, True
        answer = {"lease": lease.terms.id, "cores": lease.cores or self._keeper.assign_cores(lease)}
        if self._local:
            answer["scratch"] = lease.scratch(node) if message["scratch"] else ""
        else:
            answer["folder"] = lease.folder
            # A job's connections are its own, but outside a job bpsh shares one with whatever else the user runs.
            if message["lease"] and (sshd := members.sshd_above(peer.pid)) and members.uid_of(sshd.pid) == peer.uid:
                lease.connections = {*filter(processes.is_alive, lease.connections), sshd.key}
        if is_first:
            self._keeper.save(lease)
        else:
            self._keeper.save_soon(lease)
        return answer

    def _lease_for(self, uid: int, lease_id: str, node: str) -> Lease | None:
        """None while a local daemon lacks its lease or its settings, which the master is about to send."""
        if self._local and (lease_id not in self._keeper.leases if lease_id else not self._keeper.policies):
            return None
        for lease in reversed(self._keeper.leases_of(uid)):
            if node in lease.terms.cpus and lease_id in ("", lease.terms.id):
                return lease
        if (ended := self._keeper.leases.get(lease_id)) and ended.terms.uid == uid and ended.report.reason:
            raise RaccoonError(f"the job has been ended here: {ended.report.reason}", Fault.WRONG_STATE)
        whose = "this job does not" if lease_id else "no job of yours does"
        raise RaccoonError(f"only a job that holds the node may use it, and {whose}; see cmsubmit", Fault.FORBIDDEN)

    def leave(self, peer: Peer, message: Message) -> Message:
        lease, step = self._keeper.leases.get(str(message["lease"])), processes.inspect(peer.pid)
        if lease is not None and step is not None:
            # The kernel's count of its children, since a user's word for it could be anything.
            used = (0.0, 0) if self._local else (step.cpu_seconds, min(int(message["peak_bytes"]), 2**50))
            lease.close_step(step.key, *used)
            self._keeper.save_soon(lease)
        return {}

    def admit(self, peer: Peer, message: Message) -> Message:
        """Asked by PAM, as root. The login is ended with the user's last job here."""
        if not is_operator(peer.uid):
            raise RaccoonError("only root may ask who can log in", Fault.FORBIDDEN)
        uid = int(message["uid"])
        if self._is_administrator(uid):
            return {}
        if not self._keeper.leases_of(uid):
            raise RaccoonError("you have no job on this node; `cmsubmit -I` gets you one", Fault.FORBIDDEN)
        if sshd := members.sshd_above(peer.pid):
            self._keeper.add_login(members.Login(*sshd.key, uid, str(message["connection"])))
            self._on_login()
        return {}

    def _is_administrator(self, uid: int) -> bool:
        if is_operator(uid):
            return True
        names = set()
        with contextlib.suppress(KeyError):
            account = pwd.getpwuid(uid)
            names.add(account.pw_name)
            for gid in os.getgrouplist(account.pw_name, account.pw_gid):
                with contextlib.suppress(KeyError):
                    names.add(f"@{grp.getgrgid(gid).gr_name}")
        return not names.isdisjoint(self.administrators)
