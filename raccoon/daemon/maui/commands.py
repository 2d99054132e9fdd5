"""Maui's own commands, through which reservations are made. They wait, so they never run on the wiki thread."""

import os
import re
import subprocess
import time
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from raccoon.config.wiki import Wiki
from raccoon.daemon.maui.setup import account_name
from raccoon.model.errors import Fault, RaccoonError

NAME_PREFIX = "raccoon-"
_PATTERN_BYTES = 4_000  # setres takes 4,095
_TIMEOUT_SECONDS = 15


class Reservation(NamedTuple):
    name: str  # Maui adds a number, as in `NAME.0`
    start: int
    seconds: int
    resources: str  # on each node; empty for all of it
    pattern: str


def node_patterns(names: Iterable[str]) -> list[str]:
    """As few regular expressions as setres can take, which together match these nodes."""
    endings = defaultdict(list)
    # Maui ignores case here, and would take a name with TASKS in it for a count.
    for name in sorted(name.lower() for name in names):
        endings[name[:-1].replace(".", r"\.")].append(name[-1])
    chunks = [""]
    for stem, last in endings.items():
        term = f"|{stem}[{''.join(last)}]"
        if len(chunks[-1]) + len(term) > _PATTERN_BYTES:
            chunks.append("")
        chunks[-1] += term
    return [f"^({chunk[1:]})$" for chunk in chunks]


class Commands:
    """A refusal is FORBIDDEN if only an administrator can mend it, and UNREACHABLE if it may pass."""

    def __init__(self, settings: Wiki) -> None:
        self._folder = f"{settings.maui_prefix}/bin"
        home = settings.maui_home or os.environ.get("MAUIHOMEDIR")
        self._environment = {"TZ": "UTC"} | ({"MAUIHOMEDIR": home} if home else {})

    def require_rights(self) -> None:
        user = account_name(os.geteuid())
        lines = re.findall(r"^ADMIN[12]\s(.*)", self._run("showconfig"), re.MULTILINE)
        if user not in " ".join(lines).split():
            raise _no_rights()

    def reservations(self) -> set[str]:
        return set(re.findall(rf"^({NAME_PREFIX}\S+)\s+User\b", self._run("showres"), re.MULTILINE))

    def reserve(self, wanted: Reservation) -> str:
        """Returns the name that Maui gave it."""
        start = time.strftime("%H:%M:%S_%m/%d/%Y", time.gmtime(wanted.start))
        resources = ("-r", wanted.resources) if wanted.resources else ()
        said = self._run(
            "setres", "-n", wanted.name, "-s", start, "-d", str(wanted.seconds), *resources, wanted.pattern
        )
        if (match := re.search(r"reservation '(\S+)' created", said)) is None:
            raise RaccoonError(f"setres said: {said[:300]}", Fault.UNREACHABLE)
        return match[1]

    def release(self, name: str) -> None:
        self._run("releaseres", name)

    def _run(self, command: str, *words: str) -> str:
        path = f"{self._folder}/{command}"
        try:
            done = subprocess.run(
                [path, *words],
                env=self._environment,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                timeout=_TIMEOUT_SECONDS,
            )
        except OSError as error:
            raise RaccoonError(f"wiki.maui_prefix: cannot run {path}: {error.strerror}", Fault.FORBIDDEN) from None
        except subprocess.TimeoutExpired:
            raise RaccoonError(f"{command} had no answer from Maui", Fault.UNREACHABLE) from None
        if "not authorized" in done.stderr:
            raise _no_rights()
        if done.returncode:
            raise RaccoonError(f"{command} failed: {' '.join(done.stderr.split())[:300]}", Fault.UNREACHABLE)
        return done.stdout


def _no_rights() -> RaccoonError:
    user = account_name(os.geteuid())
    return RaccoonError(
        f"the daemon's user, {user}, lacks Maui's administrator rights (ADMIN1 in maui.cfg)", Fault.FORBIDDEN
    )
