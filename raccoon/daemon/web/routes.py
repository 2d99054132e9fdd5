"""Which requests are answered, and with what. Runs on the reactor."""

import json
import re
import socket
from collections.abc import Callable
from http import HTTPStatus
from importlib import resources

from raccoon.daemon.core import Core
from raccoon.daemon.health import Health
from raccoon.daemon.web.reply import Reply, plain
from raccoon.daemon.web.shared_pages import SharedPages
from raccoon.model.errors import Fault, RaccoonError
from raccoon.web import query

_FILES = {"page.css": "text/css", "page.js": "text/javascript", "icon.svg": "image/svg+xml"}
_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([0-9a-z._-]+?)\.?)(?::[0-9]{0,5})?")


class Routes:
    def __init__(self, core: Core, health: Health, pages: SharedPages) -> None:
        self._core, self._health, self._pages = core, health, pages
        machine, listen = socket.gethostname().lower(), core.settings.web.listen
        self._own_names = {"localhost", "127.0.0.1", "::1", machine, machine.partition(".")[0]}
        self._own_names |= {listen.host.lower()} if listen else set()
        # Read now, so that the reactor never waits on a disk.
        folder = resources.files("raccoon.web") / "static"
        self._files = {
            name: Reply(HTTPStatus.OK, f"{kind}; charset=utf-8", (folder / name).read_bytes())
            for name, kind in _FILES.items()
        }

    def is_own(self, host_header: str, local_address: str) -> bool:
        """Another site's page can point its own name at this machine, and read the queue through the browser."""
        match = _HOST.fullmatch(host_header.lower())
        known = {*self._own_names, *self._core.settings.web.hosts, local_address.removeprefix("::ffff:")}
        return match is not None and (match[1] or match[2]) in known

    def get(self, target: str, answer: Callable[[Reply], None]) -> None:
        path, _, parameters = target.removeprefix("/").partition("?")
        if path in self._files:
            answer(self._files[path])
        elif path == "healthz":
            report = self._health.report()
            shown = {key: report[key] for key in ("healthy", "threads")}
            if report["stuck"]:
                # The sentences name users' processes.
                shown["stuck"] = ["see `raccoon status`"] if self._core.settings.web.hide_names else report["stuck"]
            body = json.dumps(shown).encode() + b"\n"
            status = HTTPStatus.OK if report["healthy"] else HTTPStatus.SERVICE_UNAVAILABLE
            answer(Reply(status, "application/json", body))
        else:
            try:
                self._pages.ask(query.parse(path, parameters), answer)
            except RaccoonError as error:
                answer(
                    plain(HTTPStatus.NOT_FOUND if error.code is Fault.NOT_FOUND else HTTPStatus.BAD_REQUEST, str(error))
                )
