"""Settings for the status page and the Prometheus metrics."""

import re
from typing import Annotated

from pydantic import Field

from raccoon.config.values import Address, Seconds, Section, from_text
from raccoon.model.errors import RaccoonError


def _host_name(text: str) -> str:
    if not re.fullmatch(r"[0-9A-Za-z][0-9A-Za-z._-]{0,252}", text):
        raise RaccoonError(
            f"{text[:80]!r} is not a host name; write it without a scheme, port or path, such as status.lab.example"
        )
    return text.lower().removesuffix(".")


class Web(Section):
    listen: Address | None = None
    """Where the status page and `/metrics` are served. Left out, or with port 0: a free port, which is kept."""
    hosts: tuple[Annotated[str, from_text(_host_name)], ...] = ()
    """Further names that browsers reach the page by. `localhost`, addresses and this machine's name always work."""
    hide_names: bool = False
    """Leave the names of users and jobs off the page, and with them any remark that could hold one."""
    refresh: Seconds = Field(default=5, gt=0)
    """Time between updates of an open page."""
