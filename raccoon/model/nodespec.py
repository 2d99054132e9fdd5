"""Node specifications in the language of PBS, such as `4:ppn=2+2:fast#large`.

spec  = group { "+" group } { "#" word }
group = ( number | item ) { ":" item }
item  = word | "ppn=" number | "gpus=" number | "mics=" number
"""

import re
from typing import Any, NamedTuple

from raccoon.model.errors import RaccoonError
from raccoon.model.text import printable

MAX_SPEC_CHARACTERS = 65_536
MAX_NUMBER = 10_000_000

_FOREIGN = re.compile(r"[^A-Za-z0-9._:+#=-]")
_COUNTED = ("ppn", "gpus", "mics")
_GPU_FLAGS = ("exclusive_thread", "exclusive", "exclusive_process", "default", "shared", "reseterr")
_SHOWN_EACH_SIDE = 35


class NodeGroup(NamedTuple):
    nodes: int = 1
    host: str | None = None  # the leading word: a node's name or a property
    ppn: int = 1
    gpus: int = 0
    mics: int = 0
    gpu_flags: tuple[str, ...] = ()
    properties: tuple[str, ...] = ()


class NodeSpec(NamedTuple):
    text: str
    groups: tuple[NodeGroup, ...]
    globals: tuple[str, ...] = ()
    shared: bool = False
    exclusive: bool = False

    @property
    def total_nodes(self) -> int:
        return sum(group.nodes for group in self.groups)

    @property
    def total_processors(self) -> int:
        return sum(group.nodes * group.ppn for group in self.groups)

    def words(self, group: NodeGroup) -> tuple[str, ...]:
        """What each node of a group must have, as its name or as a property."""
        return tuple(dict.fromkeys((*([group.host] if group.host else []), *group.properties, *self.globals)))


class _Piece(NamedTuple):
    """A stretch of a specification that knows where it stands, so that an error can point at it."""

    whole: str
    start: int
    text: str

    def split(self, separator: str) -> list["_Piece"]:
        pieces, start = [], self.start
        for text in self.text.split(separator):
            pieces.append(_Piece(self.whole, start, text))
            start += len(text) + 1
        return pieces

    def fault(self, problem: str, offset: int = 0) -> RaccoonError:
        at = self.start + offset
        before = ("..." if at > _SHOWN_EACH_SIDE else "") + self.whole[max(0, at - _SHOWN_EACH_SIDE) : at]
        after = printable(self.whole[at : at + _SHOWN_EACH_SIDE])
        return RaccoonError(
            f"bad node specification, at character {at + 1}: {problem}\n  {before}{after}\n  {' ' * len(before)}^"
        )

    def number(self, what: str) -> int:
        if other := re.search("[^0-9]|^$", self.text):
            raise self.fault(f"{what} must be a whole number", other.start())
        digits = self.text.lstrip("0")
        if not digits or len(digits) > 9 or int(digits) > MAX_NUMBER:
            raise self.fault(f"{what} must be from 1 to {MAX_NUMBER:,}")
        return int(digits)

    def word(self) -> str:
        if not self.text:
            raise self.fault("a count, a node's name or a property is missing here")
        if not self.text[0].isalpha():
            raise self.fault("a name or property starts with a letter, and a count comes first in its group")
        return self.text


def parse_nodespec(text: str) -> NodeSpec:
    if len(text) > MAX_SPEC_CHARACTERS:
        raise RaccoonError(f"the node specification is over the limit of {MAX_SPEC_CHARACTERS:,} characters")
    text = text.strip()
    whole = _Piece(text, 0, text)
    if foreign := _FOREIGN.search(text):
        raise whole.fault(f"{foreign[0]!r} is not allowed; write it like 2:ppn=4:fast+n7", foreign.start())
    body, *modifiers = whole.split("#")
    groups = tuple(map(_group, body.split("+")))
    words: dict[str, None] = {}
    for modifier in modifiers:
        if more := re.search("[:+=]", modifier.text):
            raise modifier.fault("only single words follow #, after the last group, as in 2+1:fast#big", more.start())
        words[modifier.word()] = None
    properties = tuple(word for word in words if word not in ("shared", "excl"))
    return NodeSpec(text, groups, properties, "shared" in words, "excl" in words)


def contradiction(spec: NodeSpec) -> RaccoonError | None:
    """Apart from parsing, so that the submit filter can report it together with a job's other faults."""
    if not (spec.shared and spec.exclusive):
        return None
    last = [word for word in _Piece(spec.text, 0, spec.text).split("#") if word.text in ("shared", "excl")][-1]
    return last.fault("#shared and #excl contradict each other; keep one")


def _group(piece: _Piece) -> NodeGroup:
    fields: dict[str, Any] = {}
    flags, properties = [], []
    for position, item in enumerate(piece.split(":")):
        if position == 0 and item.text[:1].isdigit():
            fields["nodes"] = item.number("a group that starts with a digit starts with its count, which")
        elif "=" in item.text:
            key = item.text.partition("=")[0]
            if key not in _COUNTED:
                raise item.fault("only ppn, gpus and mics take a value")
            if key in fields:
                raise item.fault(f"{key} is given twice in one group")
            fields[key] = _Piece(item.whole, item.start + len(key) + 1, item.text[len(key) + 1 :]).number(key)
        elif "gpus" in fields and item.text in _GPU_FLAGS:
            flags.append(item.text)
        elif "gpus" in fields and item.text == "prohibited":
            raise item.fault("a job cannot use GPUs in the mode prohibited")
        elif item.text == "shared":
            raise item.fault("shared applies to the whole job; write #shared at the end")
        elif position == 0:
            fields["host"] = item.word()
        else:
            properties.append(item.word())
    return NodeGroup(**fields, gpu_flags=tuple(flags), properties=tuple(properties))
