"""What is known of one host at one moment."""

from collections.abc import Mapping
from typing import NamedTuple


class Host(NamedTuple):
    name: str
    up: bool
    reason: str = ""  # why it is down
    address: str = ""
    reported_at: float = 0.0  # Unix seconds of its last good sample; 0 if there was none
    values: Mapping[str, float | str] = {}  # by Ganglia's names and in its units; empty while it is down
    xml: bytes = b""  # the same values, as METRIC elements
