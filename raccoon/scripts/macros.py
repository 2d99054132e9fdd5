"""LoadLeveler's `$(name)`."""

import contextlib
import os
import pwd
import re
from collections.abc import Mapping

from raccoon.model.errors import RaccoonError

MACRO = re.compile(r"\$\((\w+)\)")
_LONGEST_VALUE = 65_536


def site_macros(script: str) -> dict[str, str]:
    hostname = os.uname().nodename
    host, _, domain = hostname.partition(".")
    macros = {"host": host, "hostname": hostname, "domain": domain, "schedd_host": host, "schedd_hostname": hostname}
    with contextlib.suppress(KeyError):
        macros["user"] = pwd.getpwuid(os.getuid()).pw_name
    return macros | {"home": os.path.expanduser("~"), "executable": script}


def expand_macros(text: str, macros: Mapping[str, str]) -> str:
    """Fill in each `$(name)` that is known. A value may name others, as in `error = $(output)`."""
    for _ in range(4):
        pieces = MACRO.split(text)
        pieces[1::2] = (macros.get(name.lower(), f"$({name})") for name in pieces[1::2])
        if sum(map(len, pieces)) > _LONGEST_VALUE:
            raise RaccoonError(f"{text[:40]!r} grows past the limit of {_LONGEST_VALUE:,} characters")
        text = "".join(pieces)
    return text
