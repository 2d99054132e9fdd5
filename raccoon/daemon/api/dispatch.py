"""Decoding a call, naming its caller and running its method. Belongs to the xmlrpc thread."""

import contextlib
import grp
import logging
import os
import pwd
from collections.abc import Callable
from concurrent.futures import Future

from raccoon.daemon.core import Core
from raccoon.daemon.methods import Caller
from raccoon.model.errors import Fault, RaccoonError
from raccoon.rpc import codec
from raccoon.sockets import Peer

log = logging.getLogger(__name__)


class Dispatcher:
    def __init__(self, core: Core) -> None:
        self._core = core

    def dispatch(self, peer: Peer, body: bytes, answer: Callable[[bytes], None], end_turn: Callable[[], None]) -> None:
        """Calls `answer` and `end_turn` once each; the second lets the same user's next call in."""
        outcome: Future[object] = Future()
        waits = False
        try:
            name, parameters = codec.decode_call(body)
            method = self._core.methods.named(name)
            waits = method.waits
            result = method(self._identify(peer), parameters)
        except Exception as error:
            outcome.set_exception(error)
        else:
            if isinstance(result, Future):
                outcome = result
            else:
                outcome.set_result(result)

        def reply(done: Future[object]) -> None:
            answer(_encode(done))
            if not waits:
                end_turn()

        if waits:
            end_turn()
        if outcome.done():
            reply(outcome)
        else:
            outcome.add_done_callback(lambda done: self._core.xmlrpc.post(reply, done))

    def _identify(self, peer: Peer) -> Caller:
        is_daemon = peer.uid == os.geteuid()
        if not is_daemon and not self._core.instance.serves_everyone:
            raise RaccoonError("this instance serves only its owner; `raccoon up` starts your own", Fault.FORBIDDEN)
        try:
            account = pwd.getpwuid(peer.uid)
        except KeyError:
            if not is_daemon:
                raise RaccoonError(f"uid {peer.uid} has no account on the master", Fault.FORBIDDEN) from None
            return Caller(peer.uid, peer.gid, str(peer.uid), {_group_name(peer.gid): peer.gid}, is_admin=True)
        groups = {_group_name(gid): gid for gid in os.getgrouplist(account.pw_name, account.pw_gid)}
        names = {account.pw_name, *(f"@{group}" for group in groups)}
        is_admin = is_daemon or not names.isdisjoint(self._core.settings.administrators)
        gid = peer.gid if peer.gid in groups.values() else account.pw_gid
        return Caller(peer.uid, gid, account.pw_name, groups, is_admin)


def _group_name(gid: int) -> str:
    with contextlib.suppress(KeyError):
        return grp.getgrgid(gid).gr_name
    return str(gid)


def _encode(outcome: Future[object]) -> bytes:
    try:
        return codec.encode_result(outcome.result())
    except RaccoonError as error:
        return codec.encode_fault(error)
    except Exception:
        log.exception("a call failed")
        return codec.encode_fault(RaccoonError("the daemon failed on this call; its log has the cause", Fault.INTERNAL))
