"""Pieces of the sentences that tell users what their jobs need, and when."""

import time
from collections.abc import Sequence

from raccoon.model.text import counted
from raccoon.model.units import format_size
from raccoon.sched.demand import Piece, Where


def listed(words: Sequence[str], most: int = 5) -> str:
    shown = [*words[:most], *([f"{len(words) - most:,} more"] if len(words) > most else [])]
    return " and ".join(filter(None, (", ".join(shown[:-1]), *shown[-1:])))


def clock(moment: float, now: float) -> str:
    """Local time, with no more of the date than is needed."""
    then, today = time.localtime(moment), time.localtime(now)
    if then[:3] != today[:3]:
        return time.strftime("%Y-%m-%d %H:%M", then)
    return time.strftime("%H:%M:%S" if abs(moment - now) < 600 else "%H:%M", then)


def qualities(where: Where) -> list[str]:
    """Each completes "nodes with ..."."""
    wanted = (("architecture", where.arch), ("operating system", where.os))
    return [*(f"property {word}" for word in where.words), *(f"{key} {value}" for key, value in wanted if value)]


def sizes(piece: Piece, free: str = "") -> list[str]:
    """Each completes "nodes with ...". One processor goes without saying."""
    memory = piece.memory_bytes + piece.node_memory_bytes
    return [
        *([counted(piece.cpus, f"{free}processor")] if piece.cpus > 1 else []),
        *([f"{format_size(memory)} of {free}memory"] if memory else []),
        *([counted(piece.gpus, f"{free}GPU")] if piece.gpus else []),
    ]


def having(features: Sequence[str], where: Where) -> str:
    """What follows "nodes"."""
    limits = f" (it may use only nodes {listed([limit.label for limit in where.limits])})" if where.limits else ""
    return (f" with {listed(features)}" if features else "") + limits
