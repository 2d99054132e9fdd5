"""Calls to the daemon over its Unix socket, riding out a restart. Internal.

Every method is safe to repeat, so a call whose answer was lost is simply made again.
"""

import json
import os
import socket
import time
from typing import Any

from raccoon.client import remote
from raccoon.client.exchange import Exchange
from raccoon.instance import Instance
from raccoon.model.errors import Fault, RaccoonError
from raccoon.model.units import format_size
from raccoon.protocol import codec
from raccoon.system import sockets

RETRY_SECONDS = 30.0
# After `raccoon down` the daemon may be gone for good, so its users are told sooner.
_RETRY_SECONDS_WHEN_STOPPED = 5.0
_ANSWER_SECONDS = 90.0


class Connection:
    def __init__(self, instance: Instance, retry_seconds: float = RETRY_SECONDS) -> None:
        self.instance = instance
        self._retry_seconds = retry_seconds
        self.master = remote.master_of(instance)
        self._http = Exchange(self._connect)
        self._has_answered = False

    def close(self) -> None:
        self._http.close()

    def call(self, method: str, *parameters: object) -> Any:
        body = codec.encode_call(method, parameters)
        if len(body) > codec.MAX_CALL_BYTES:
            limit = format_size(codec.MAX_CALL_BYTES)
            raise RaccoonError(f"the request is {format_size(len(body))}, over the limit of {limit}", Fault.OVER_LIMIT)
        return codec.decode_result(self._exchange("POST", "/RPC2", body))

    def health(self) -> dict[str, Any]:
        body = self._exchange("GET", "/health", b"")
        # A connection that is refused gets an XML-RPC fault, whatever it asked.
        return dict(codec.decode_result(body) if body.startswith(b"<") else json.loads(body))

    def _connect(self) -> socket.socket:
        if self.master:
            return remote.connect(self.master, self.instance, _ANSWER_SECONDS)
        return sockets.connect(self.instance.socket, _ANSWER_SECONDS)

    def _exchange(self, verb: str, path: str, body: bytes) -> bytes:
        failing_since = None
        while True:
            was_open = self._http.is_open
            try:
                answer = self._http.ask(verb, path, body)
            except OSError as error:
                if was_open and not isinstance(error, TimeoutError):
                    continue  # it may only have been closed for being idle
                failing_since = failing_since or time.monotonic()
                waited = time.monotonic() - failing_since
                if isinstance(error, PermissionError | TimeoutError) or waited >= self._patience():
                    raise self._unreachable(error, waited) from None
                time.sleep(min(0.02 + waited / 10, 0.25))
            else:
                self._has_answered = True
                return answer

    def _patience(self) -> float:
        if self.master or self._has_answered or os.path.exists(self.instance.up_marker):
            return self._retry_seconds
        return min(self._retry_seconds, _RETRY_SECONDS_WHEN_STOPPED) if os.path.exists(self.instance.lock_file) else 0

    def _unreachable(self, error: Exception, waited_seconds: float) -> RaccoonError:
        home = self.instance.home
        if isinstance(error, PermissionError):
            message = f"the instance in {home} serves only its owner; `raccoon up` starts your own"
            return RaccoonError(message, Fault.FORBIDDEN)
        if self.master:
            message = f"the daemon on {self.master} does not answer; see `raccoon status` there"
        elif isinstance(error, TimeoutError):
            message = f"the daemon in {home} gave no answer in {_ANSWER_SECONDS:.0f} s; see `raccoon status`"
        elif os.path.exists(self.instance.up_marker):
            waited = f" (waited {waited_seconds:.0f} s for it to come back)" if waited_seconds >= 1 else ""
            starter = "`systemctl start raccoon`" if self.instance.kind == "system" else "`raccoon up`"
            message = f"the daemon in {home} is not running{waited}; {starter} restarts it with its jobs"
        elif self.instance.kind == "system" and os.path.exists(self.instance.settings_file):
            # `raccoon up` would take this user off the cluster, to an instance of their own.
            message = f"the system's Raccoon ({home}) is not running; root starts it with `systemctl start raccoon`"
        elif self.instance.kind == "system":
            message = f"Raccoon is not running, neither for you nor for the system ({home}); start it with `raccoon up`"
        else:
            message = f"Raccoon is not running in {home}; start it with `raccoon up`"
        return RaccoonError(message, Fault.UNREACHABLE)
