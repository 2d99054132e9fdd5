"""Decoding a call, naming its caller and running its method. Belongs to the xmlrpc thread."""

import contextlib
import functools
import grp
import logging
import os
import pwd
import time
from collections.abc import Callable
from concurrent.futures import Future

from raccoon.daemon.core import Core
from raccoon.daemon.methods import Caller
from raccoon.model.errors import Fault, RaccoonError
from raccoon.protocol import codec
from raccoon.store import database
from raccoon.system.sockets import Peer

log = logging.getLogger(__name__)


class Dispatcher:
    def __init__(self, core: Core) -> None:
        self._core = core

    def dispatch(self, peer: Peer, body: bytes, tell: Callable[[bytes | None, bool], None]) -> None:
        """`tell` gets the answer, and whether the same user's next call may now come in: each once."""
        outcome: Future[object] = Future()
        waits = brief = False
        try:
            name, parameters = codec.decode_call(body)
            method = self._core.methods.named(name)
            waits, brief = method.waits, method.brief
            result = method(self._identify(peer), parameters)
        except Exception as error:
            outcome.set_exception(error)
        else:
            if isinstance(result, Future):
                outcome = result
            else:
                outcome.set_result(result)

        def reply(done: Future[object]) -> None:
            tell(_encode(done), not waits)

        if waits:
            tell(None, True)
        if brief or outcome.done():
            outcome.add_done_callback(reply)
        else:
            outcome.add_done_callback(lambda done: self._core.xmlrpc.post(reply, done))

    def _identify(self, peer: Peer) -> Caller:
        is_daemon = peer.uid == os.geteuid()
        if not is_daemon and not self._core.instance.serves_everyone:
            raise RaccoonError("this instance serves only its owner; `raccoon up` starts your own", Fault.FORBIDDEN)
        account = _account(peer.uid, peer.gid, int(time.monotonic()))
        if account is None and not is_daemon:
            raise RaccoonError(f"uid {peer.uid} has no account on the master", Fault.FORBIDDEN)
        user, gid, groups = account or (str(peer.uid), peer.gid, {_group_name(peer.gid): peer.gid})
        names = {user, *(f"@{group}" for group in groups)}
        return Caller(
            peer.uid, gid, user, groups, is_daemon or not names.isdisjoint(self._core.settings.administrators)
        )


@functools.lru_cache(maxsize=256)
def _account(uid: int, gid: int, second: int) -> tuple[str, int, dict[str, int]] | None:
    """Name, group and all groups. Kept for the `second`, so that a burst of calls asks the user database once."""
    try:
        entry = pwd.getpwuid(uid)
    except KeyError:
        return None
    groups = {_group_name(number): number for number in os.getgrouplist(entry.pw_name, entry.pw_gid)}
    return entry.pw_name, gid if gid in groups.values() else entry.pw_gid, groups


def _group_name(gid: int) -> str:
    with contextlib.suppress(KeyError):
        return grp.getgrgid(gid).gr_name
    return str(gid)


def _encode(outcome: Future[object]) -> bytes:
    try:
        return codec.encode_result(outcome.result())
    except RaccoonError as error:
        return codec.encode_fault(error)
    except Exception as error:
        if database.is_damage(error):
            log.error("a call failed: %s", database.DAMAGED)
            return codec.encode_fault(RaccoonError(database.DAMAGED, Fault.STORAGE))
        log.exception("a call failed")
        return codec.encode_fault(RaccoonError("the daemon failed on this call; its log has the cause", Fault.INTERNAL))
