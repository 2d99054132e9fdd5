"""What any user may ask of the node daemon: which job a step belongs to, and whether they may log in."""

import contextlib
import grp
import os
import pwd
from collections.abc import Callable, Collection

from raccoon.execution.records import Login
from raccoon.model.errors import Fault, RaccoonError
from raccoon.node.attempt import Attempt
from raccoon.node.attempts import Attempts
from raccoon.node.threads import Threads
from raccoon.protocol.node_socket import Message
from raccoon.system import processes
from raccoon.system.sockets import Peer

LOGINS_BEFORE_PRUNING = 8


def is_operator(uid: int) -> bool:
    """Whether this user may give the daemon orders."""
    return uid in (0, os.geteuid())


class AccessCheck:
    def __init__(self, attempts: Attempts, threads: Threads, on_login: Callable[[], None]) -> None:
        self._attempts, self._threads, self._on_login = attempts, threads, on_login
        self.administrators: Collection[str] | None = None  # None until the master has sent its settings

    async def enter(self, peer: Peer, message: Message) -> Message:
        """Name the job that the calling step is to join, and its shepherd's socket. An administrator needs no job."""
        tag, node = str(message["lease"]), str(message["node"])
        if not tag and await self._is_administrator(peer.uid):
            return {}
        if self.administrators is None:
            return {"wait": True}
        attempt = self._attempt_for(peer.uid, tag, node)
        # A shepherd that takes no steps is ending the job, or else is of format 1, whose steps are its descendants.
        if attempt.status is None or (not attempt.status.takes_steps and attempt.status.ending):
            return {"wait": True}
        return {"lease": attempt.lease.tag, "socket": attempt.entry.step_socket if attempt.status.takes_steps else ""}

    def _attempt_for(self, uid: int, tag: str, node: str) -> Attempt:
        for attempt in reversed(self._attempts.ready_for(uid)):
            if node in attempt.lease.cpus and tag in ("", attempt.lease.tag) and not attempt.report().result:
                return attempt
        for attempt in self._attempts.by_id.values():
            if tag and (attempt.lease.tag, attempt.lease.uid) == (tag, uid) and (ending := attempt.report().ending):
                raise RaccoonError(f"the job has been ended here: {ending.reason.text or ending.outcome}")
        whose = "this job does not" if tag else "no job of yours does"
        raise RaccoonError(f"only a job that holds the node may use it, and {whose}; see cmsubmit", Fault.FORBIDDEN)

    async def admit(self, peer: Peer, message: Message) -> Message:
        """Answer PAM, which asks as root. The login is ended with the user's last job here."""
        if not is_operator(peer.uid):
            raise RaccoonError("only root may ask who can log in", Fault.FORBIDDEN)
        uid, attempts = int(message["uid"]), self._attempts
        if await self._is_administrator(uid):
            return {}
        if len(own := [login for login in attempts.logins if login.uid == uid]) >= LOGINS_BEFORE_PRUNING:
            # One stays, by which shepherds know that something may have come in.
            unused = await self._threads.call(_unused, own[1:])
            attempts.logins = [login for login in attempts.logins if login not in unused]
        if all(attempt.is_empty or attempt.ended_logins for attempt in attempts.ready_for(uid)):
            raise RaccoonError("you have no job on this node; `cmsubmit -I` gets you one", Fault.FORBIDDEN)
        if (caller := processes.inspect(peer.pid)) and (sshd := processes.sshd_above(caller)):
            attempts.logins.append(Login(*sshd.key, uid, str(message["connection"])))
            attempts.follow_logins(uid)
            self._on_login()
        return {}

    async def _is_administrator(self, uid: int) -> bool:
        if is_operator(uid):
            return True
        return bool(self.administrators) and not (await self._threads.call(_names, uid)).isdisjoint(
            self.administrators or ()
        )


def _names(uid: int) -> set[str]:
    """List a user's name, and their groups as `@name`."""
    names = set()
    with contextlib.suppress(KeyError):
        account = pwd.getpwuid(uid)
        names.add(account.pw_name)
        for gid in os.getgrouplist(account.pw_name, account.pw_gid):
            with contextlib.suppress(KeyError):
                names.add(f"@{grp.getgrgid(gid).gr_name}")
    return names


def _unused(logins: list[Login]) -> set[Login]:
    """Find the logins that are closed, and have left no process behind."""
    closed = {login.variable: login for login in logins if not processes.is_alive(login.key)}
    for process in processes.everyone() if closed else []:
        for variable in closed.keys() & processes.variables(process):
            del closed[variable]
    return set(closed.values())
