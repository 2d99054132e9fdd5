"""Numbers, times and node names as the pages write them."""

import functools
import math
import time
from collections.abc import Sequence

from ClusterShell.NodeSet import RESOLVER_NOGROUP as NO_GROUPS
from ClusterShell.NodeSet import NodeSet

from raccoon.turns import in_turns

_MOST_FOLDED = 1024
NOTHING = "\N{EN DASH}"


def number(value: float) -> str:
    if not math.isfinite(value):
        return NOTHING
    return f"{value:,.0f}" if abs(value) >= 100 else f"{round(value, 1 if abs(value) >= 10 else 2) + 0:g}"


def percent(value: float) -> str:
    return f"{round(value):,}%" if math.isfinite(value) else NOTHING


def share(part: float, whole: float) -> float:
    """In percent."""
    return 100 * part / whole if whole else math.nan


def size(size_bytes: float) -> str:
    if not math.isfinite(size_bytes):
        return NOTHING
    power = min(5, max(0, int(size_bytes).bit_length() - 1) // 10)
    return f"{number(round(size_bytes / 1024**power, 1))} {('B', 'KB', 'MB', 'GB', 'TB', 'PB')[power]}"


def rate(bytes_a_second: float) -> str:
    return f"{size(bytes_a_second)}/s" if math.isfinite(bytes_a_second) else NOTHING


def duration(seconds: float) -> str:
    """In its two largest units, rounded down."""
    whole = max(0, int(seconds))
    parts = [(whole // 86400, "d"), (whole // 3600 % 24, "h"), (whole // 60 % 60, "m"), (whole % 60, "s")]
    first = next((index for index, (count, _) in enumerate(parts) if count), 0)
    return " ".join(f"{count}{unit}" for count, unit in parts[first : first + 2] if count) or "0s"


def moment(at: float, now: float, seconds: bool = False) -> str:
    """The master's local time, with no more of the date than is needed."""
    then, today = time.localtime(at), time.localtime(now)
    date = "" if then[:3] == today[:3] else "%a %d %b " if abs(at - now) < 180 * 86400 else "%Y-%m-%d "
    return time.strftime(date + ("%H:%M:%S" if seconds else "%H:%M"), then)


def node_set(names: Sequence[str], width: int = 200) -> str:
    """As `n[0-3,7]`. If that is longer than `width`, the first few and a count."""
    count = min(len(names), _MOST_FOLDED)
    while len(text := _fold(tuple(names[:count]))) > width and count > 1:
        count //= 4 if count >= 4 else 2
    return text + (f" and {len(names) - count:,} more" if len(names) > count else "")


@functools.lru_cache(maxsize=256)
def _fold(names: tuple[str, ...]) -> str:
    folded = NodeSet(resolver=NO_GROUPS)
    folded.updaten(in_turns(names))
    return str(folded)
