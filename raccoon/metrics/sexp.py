"""S-expressions as Supermon writes them: lists and bare atoms, with no quoting."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

MAX_DEPTH = 16
MAX_LIST_BYTES = 2**20
# Lists that one reply may leave unclosed, or make too deep or too large, before the rest of it is given up.
MAX_BROKEN_LISTS = 100

Tree = list[Any]  # of atoms and trees

_HEAD = re.compile(r"\(\s*+([^\s()]++)")
# Atomic, so that matching takes linear time whatever the input. Python 3.11.2 gets `*+` after a group wrong.
_BALANCED = re.compile(r"\((?>(?:[^()]++|" * (MAX_DEPTH - 1) + r"\([^()]*+\)" + r")*)\)" * (MAX_DEPTH - 1))


class Garbage(ValueError):
    """What a source sent cannot be used. The text says why."""


class Headed(NamedTuple):
    """A list that starts with an atom."""

    head: str
    text: str | None  # None if it is broken


def parse(text: str) -> Tree:
    """The list that is the whole of `text`. Splitting is several times faster than a tokenizer."""
    before, *pieces = text.split("(")
    current: Tree = before.split()
    parents: list[Tree] = []
    try:
        for piece in pieces:
            atoms, closed, rest = piece.partition(")")
            child = atoms.split()
            current.append(child)
            if closed and not rest:
                continue
            parents.append(current)
            current = child
            if closed:
                for between in rest.split(")"):
                    current = parents.pop()
                    current += between.split()
    except IndexError:
        raise Garbage("a parenthesis closes no list") from None
    if parents or len(current) != 1 or not isinstance(current[0], list):
        raise Garbage("it is not one whole list")
    return current[0]


def headed_lists(text: str, start: re.Pattern[str]) -> Iterator[Headed]:
    """The outermost lists that begin with an atom, and that hold no list that matches `start`.

    After a broken list, reading goes on at the next such match. No step scans much more than one list, so other
    threads never wait long for the interpreter.
    """
    position = passed_over = 0
    while head := _HEAD.search(text, position, position + MAX_LIST_BYTES):
        whole = _BALANCED.match(text, head.start(), head.start() + MAX_LIST_BYTES)
        inner = start.search(text, head.end(), whole.end() if whole else head.end() + 4 * MAX_LIST_BYTES)
        if whole and not inner:
            position = whole.end()
            yield Headed(head[1], whole[0])
            continue
        # A list with nothing of its own before the inner one only groups others.
        if not inner or text[head.end() : inner.start()].strip("( \t\r\n"):
            yield Headed(head[1], None)
        passed_over += not whole
        if passed_over > MAX_BROKEN_LISTS:
            raise Garbage(f"over {MAX_BROKEN_LISTS} of its lists are broken")
        if not inner:
            return
        position = inner.start()
