"""Where a Supermon reply ends, and which hosts it speaks of. One host's garbage costs the others nothing."""

import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

from raccoon.metrics.sexp import MAX_BROKEN_LISTS, MAX_DEPTH, MAX_LIST_BYTES, Garbage, Tree, headed_lists, parse
from raccoon.model.text import from_bytes

MAX_REPLY_BYTES = 64 * 2**20
MAX_HOSTS = 20_000

# A list that holds one of these is a host.
_TELLING = frozenset({"cpuinfo", "avenrun", "time", "netinfo", "meminfo"})
_ANY_TELLING = rf"(?:{'|'.join(sorted(_TELLING))})[\s(]"
_HOST_START = re.compile(
    rf"\(\s*+(?!{_ANY_TELLING})[^\s()]++\s*+\(\s*+(?:\(\s*+{_ANY_TELLING}|(?:cpuinfo|meminfo|netinfo)[\s(])"
)
# One version of the kernel module never closes netinfo.
_OPEN_NETINFO = re.compile(r"\(netinfo\s++(?:\((?!meminfo\s)[^()]*+\)\s*+){0,4096}(?=\(meminfo\s)")
_BROKEN = f"its lists are unbalanced, over {MAX_DEPTH} deep, or over {MAX_LIST_BYTES // 2**20} MiB"

Categories = dict[str, Tree]  # each with its name still at its head


class HostReply(NamedTuple):
    name: str | None  # None if the reply is one host's bare categories
    categories: Categories
    fault: str = ""


class ReplyBuffer:
    """Collects one reply from pieces cut anywhere."""

    def __init__(self, max_bytes: int = MAX_REPLY_BYTES) -> None:
        self.data = bytearray()
        self._max_bytes = max_bytes
        self._received = self._open = 0

    def feed(self, piece: bytes) -> bool:
        """Returns whether the reply is whole."""
        self._received += len(piece)
        if self._received > self._max_bytes:
            raise Garbage(f"its reply is over the limit of {self._max_bytes // 2**20} MiB")
        self.data += piece if self.data else piece.lstrip()
        if not self.data:
            return False
        if not self.data.startswith(b"("):
            raise Garbage("its reply is not an s-expression")
        self._open += piece.count(b"(") - piece.count(b")")
        if self._open > MAX_DEPTH + MAX_BROKEN_LISTS:
            raise Garbage(f"its lists are over the limit of {MAX_DEPTH} deep")
        if self._open == 1 and piece.endswith(b"\n") and len(self.data) <= 2**16:
            return _OPEN_NETINFO.search(from_bytes(bytes(self.data))) is not None
        return self._open <= 0


def read_reply(text: str) -> Iterator[HostReply]:
    """Host by host. Raises Garbage, perhaps after some hosts, if the rest cannot be read."""
    if len(text) <= MAX_LIST_BYTES and text.count("(") > text.count(")"):
        text = _OPEN_NETINFO.sub(r"\g<0>)", text)
    lists = headed_lists(text, _HOST_START)
    first = list(itertools.islice(lists, 64))
    if any(head in _TELLING for head, _ in first) and not any(_HOST_START.match(text or "") for _, text in first):
        whole = [text for _, text in first if text]
        if len(whole) < len(first) or len(text) > MAX_LIST_BYTES:
            raise Garbage(_BROKEN)
        yield HostReply(None, _categories([parse(text) for text in whole]))
        return
    for count, (name, host) in enumerate(itertools.chain(first, lists)):
        if count == MAX_HOSTS:
            raise Garbage(f"its reply is over the limit of {MAX_HOSTS:,} hosts")
        # Categories stand among the hosts when one of them closed its list too soon.
        if name not in _TELLING:
            yield _host(name, host)


def _host(name: str, text: str | None) -> HostReply:
    if text is None:
        return HostReply(name, {}, _BROKEN)
    categories = _categories(parse(text))
    return HostReply(name, categories, "it has no known category" if _TELLING.isdisjoint(categories) else "")


def _categories(items: Tree) -> Categories:
    found: Categories = {}
    for item in items:
        if item and type(item) is list:
            if type(item[0]) is str:
                found[item[0]] = item
            else:
                found |= _categories(item)
    return found
