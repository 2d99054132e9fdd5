"""The six requests."""

import re
from typing import NamedTuple

from raccoon.model.errors import Fault, RaccoonError

# Names are echoed in replies, where nothing can be escaped.
_NAME = r"[A-Za-z0-9._\[\]-]{1,63}"
_NAMES = rf"{_NAME}(?::{_NAME})*"
_QUERY = (rf"(?P<since>[0-9]{{1,20}}):(?P<names>{_NAMES})", "<update time>:ALL or <update time>:<id>[:<id>]...")
_JOB = (rf"(?P<job>{_NAME})", "<job>")
_FORMS = {
    "GETNODES": _QUERY,
    "GETJOBS": _QUERY,
    "STARTJOB": (rf"(?P<job>{_NAME}) +TASKLIST=(?P<names>{_NAMES})", "<job> TASKLIST=<node>[:<node>]..."),
    "CANCELJOB": (rf"(?P<job>{_NAME})(?: +TYPE=(?P<type>ADMIN|WALLCLOCK))?", "<job> TYPE=ADMIN or TYPE=WALLCLOCK"),
    "SUSPENDJOB": _JOB,
    "RESUMEJOB": _JOB,
}


class Query(NamedTuple):
    command: str
    since: int = 0  # only what changed at this Unix time or later
    names: tuple[str, ...] | None = None  # None asks for all


class Action(NamedTuple):
    command: str
    job_id: str
    task_nodes: tuple[str, ...] = ()
    overrun: bool = False  # cancelled for passing its time limit


def parse_request(payload: bytes) -> Query | Action:
    head, _, rest = payload.decode("ascii", "replace").strip().partition(" ")
    command = head.removeprefix("CMD=")
    if command == head or command not in _FORMS:
        raise RaccoonError(f"the request is not CMD= and one of {', '.join(_FORMS)}", Fault.BAD_CALL)
    pattern, usage = _FORMS[command]
    match = re.fullmatch(f" *ARG={pattern}", rest)
    if match is None:
        raise RaccoonError(f"{command} takes ARG={usage}", Fault.BAD_CALL)
    fields = match.groupdict()
    names = tuple(fields["names"].split(":")) if "names" in fields else ()
    if "since" in fields:
        return Query(command, int(fields["since"]), None if names == ("ALL",) else tuple(dict.fromkeys(names)))
    return Action(command, fields["job"], names, fields.get("type") == "WALLCLOCK")
