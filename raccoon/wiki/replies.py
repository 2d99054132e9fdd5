"""Replies, and the records in them.

Maui has no working escape for `;`, takes the first `STATE` anywhere in a record as the state, reads stray memory for
an empty value, and crashes on a last attribute without its `;`. Every record is made here, so none of that can occur.
"""

import re
from collections.abc import Mapping, Sequence

from raccoon.model.errors import RaccoonError

Attributes = Mapping[str, str | int | None]
DONE = b"SC=0 RESPONSE=done"

_WORD = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,62}")
_UNSAFE_IN_VALUE = re.compile(r"[^A-Za-z0-9._:\[\]-]")
_UNSAFE_IN_RESPONSE = re.compile(r"[^A-Za-z0-9 .,:'()<>_\[\]-]")
# Maui's own names for defaults and wildcards.
_RESERVED = frozenset({"ALL", "DEFAULT", "GLOBAL", "NONE", "NOGROUP"})


def is_word(text: str) -> bool:
    """Whether Maui takes this, unchanged, as the name of a node, user, group or feature."""
    # Maui takes the first STATE in a record for its state, and a name comes before that.
    return text not in _RESERVED and "STATE" not in text and _WORD.fullmatch(text) is not None


def attributes(values: Attributes) -> str:
    """Those that are None or empty are left out."""
    kept = [(key, value) for key, value in values.items() if value or value == 0]
    if _UNSAFE_IN_VALUE.search("".join([value for _, value in kept if type(value) is str])):
        raise ValueError(f"not safe in a Wiki record: {values!r}")
    return "".join([f"{key}={value};" for key, value in kept])


def record(name: str, state: str, updated_at: float, rest: str = "") -> str:
    """`rest` comes from `attributes`."""
    return f"#{name}:STATE={state};UPDATETIME={int(updated_at)};{rest}"


def listing(records: Sequence[str]) -> bytes:
    return f"SC=0 ARG={len(records)}{''.join(records)}".encode("ascii")


def refusal(error: RaccoonError) -> bytes:
    """The status is the fault's code, negated."""
    return f"SC=-{error.code:d} RESPONSE={_UNSAFE_IN_RESPONSE.sub(' ', str(error)[:500])}".encode("ascii")
