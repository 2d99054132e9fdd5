"""Node names in ClusterShell's ranges, such as `n[0-3,7]`. ClusterShell is slow to import, so it is loaded on use."""

import math
import re
from collections.abc import Iterable

from raccoon.model.errors import RaccoonError

MOST_NAMES = 100_000
_SPAN = r"([0-9]{1,18}) *(?:- *([0-9]{1,18}))?"


def terms_of(text: str) -> list[str]:
    """Split at the commas outside brackets."""
    return re.findall(r"(?:[^,\[]|\[[^\]]*\]?)+", text)


def most_names(pattern: str) -> int:
    """Counted from the text, since ClusterShell writes a range out as it parses it."""
    operands = re.findall(r"(?:[^,!&^\[]|\[[^\[\]]*\])+", pattern)
    return sum(math.prod(map(_most_numbers, re.findall(r"\[([^\[\]]*)\]", operand))) for operand in operands)


def _most_numbers(bracket: str) -> int:
    return sum(abs(int(last or first) - int(first)) + 1 for first, last in re.findall(_SPAN, bracket)) or 1


def expand(term: str) -> list[str]:
    if "[" not in term:
        return [term]
    from ClusterShell.NodeSet import RESOLVER_NOGROUP, NodeSet, NodeSetException
    from ClusterShell.RangeSet import RangeSetException

    unreadable = RaccoonError(f"cannot read the node range {term[:80]!r}; write it as n[0-3]")
    if not re.fullmatch(r"(?:[\w.!&^-]|\[[0-9,/ -]+\])+", term, re.ASCII):
        raise unreadable
    if most_names(term) > MOST_NAMES:
        raise RaccoonError(f"{term[:80]!r} is over the limit of {MOST_NAMES:,} nodes")
    try:
        return list(NodeSet(term, resolver=RESOLVER_NOGROUP))
    except (NodeSetException, RangeSetException):
        raise unreadable from None


def fold(names: Iterable[str]) -> str:
    from ClusterShell.NodeSet import RESOLVER_NOGROUP, NodeSet

    return str(NodeSet.fromlist(list(names), resolver=RESOLVER_NOGROUP))
