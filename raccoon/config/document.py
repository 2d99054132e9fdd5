"""YAML as a tree of text, lists and mappings that remember their lines.

Scalars stay text, because YAML's own rules read `18:30` as 1110 and `010` as 8. The tree is built from the parser's
events, so that deep nesting and aliases that multiply are refused before they cost anything.
"""

import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import yaml

MAX_DEPTH = 20
MAX_VALUES = 200_000
_TOO_DEEP = f"the nesting is over the limit of {MAX_DEPTH} levels"
_PARSER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_NOTHING = ("", "~", "null", "Null", "NULL")
_TYPOGRAPHIC_QUOTES = tuple("\u2018\u2019\u201c\u201d\u201e")
_CONTROL = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\ufffe\uffff]")
# For a line that the parser refused, the first of these that it matches is the likely cause.
_CAUSES = (
    (r"^\s*-?\s*\t", "a tab; YAML is indented with spaces only"),
    (r"^ *\xa0", "a non-breaking space, as pasted from a web page; retype the indentation"),
    (r"^```", "a Markdown fence, as copied from a web page; remove the line"),
    (r"[\s\[,][@%`]", "a value that starts with @, % or ` needs quotes"),
    (r"[{\[].*\w\[", 'inside [ ] or { }, a range needs quotes, as in "n[0-3]"'),
)


class Flaw(NamedTuple):
    line: int
    cause: str


class Unreadable(Exception):
    def __init__(self, line: int, cause: str) -> None:
        self.flaw = Flaw(line, cause)


class Item(NamedTuple):
    line: int  # of its key, where it has one
    value: "str | list[Item] | dict[str, Item] | None"

    def line_of(self, path: Sequence[str | int]) -> int:
        """The line of what the path leads to, or of the last part of it that the file has."""
        item: Item = self
        for part in path:
            members: Any = dict(enumerate(item.value)) if isinstance(item.value, list) else item.value
            if isinstance(members, dict) and part in members:
                item = members[part]
            elif part != 0:  # a lone value stands for a list of one
                break
        return item.line


def parse(text: str, flaws: list[Flaw]) -> Item:
    """Adds to `flaws` what it can read past, and raises Unreadable for the rest."""
    lines = [line.rstrip(" \t") for line in re.split("\r\n|\r|\n", text)]
    for number, line in enumerate(lines, 1):
        if control := _CONTROL.search(line):
            raise Unreadable(number, f"the control character {control[0]!r}; save the file as plain UTF-8 text")
    try:
        return _Builder(yaml.parse("\n".join(lines), _PARSER), flaws).document()
    except yaml.MarkedYAMLError as error:
        raise _explain(error, lines) from None


def _explain(error: yaml.MarkedYAMLError, lines: Sequence[str]) -> Unreadable:
    found, opened = (min(mark.line + 1, len(lines)) if mark else 0 for mark in (error.problem_mark, error.context_mark))
    if "nesting" in (error.problem or ""):  # the parser reads ahead, and may meet its own limit first
        return Unreadable(found, _TOO_DEEP)
    for pattern, cause in _CAUSES:
        if re.search(pattern, lines[found - 1][:500]):
            return Unreadable(found, cause)
    if "simple key" in (error.context or ""):
        return Unreadable(opened, "expected `key: value`, with a space after the colon")
    if "quoted" in (error.context or ""):
        return Unreadable(opened, f"in the quoted text that starts here: {error.problem}")
    within = f" ({error.context} from line {opened})" if opened and opened != found else ""
    return Unreadable(found, f"{error.problem}{within}; check the indentation, colons and brackets here and just above")


class _Builder:
    def __init__(self, events: Iterator[Any], flaws: list[Flaw]) -> None:
        self._events, self._flaws = events, flaws
        self._anchors: dict[str, tuple[Item, int]] = {}  # each with the number of values in it
        self._values = 0

    def document(self) -> Item:
        found = Item(1, None)
        for event in self._events:
            if isinstance(event, yaml.DocumentStartEvent):
                item = self._item(next(self._events), 0)
                if found.value is None:
                    found = item
                elif item.value is not None:
                    raise Unreadable(item.line, "a second document starts here; remove the `---` before it")
        return found

    def _item(self, event: Any, depth: int) -> Item:
        line, before = event.start_mark.line + 1, self._values
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise Unreadable(line, f"*{event.anchor} refers to no earlier &{event.anchor}; if it is text, quote it")
            item, values = self._anchors[str(event.anchor)]
            self._count(values, line)
            return item
        if depth > MAX_DEPTH:
            raise Unreadable(line, _TOO_DEEP)
        if event.tag and not event.tag.startswith("tag:yaml.org,2002:"):
            self._flaws.append(Flaw(line, "a value that starts with ! needs quotes"))
        if isinstance(event, yaml.ScalarEvent):
            # Long text counts for more, or aliases of it would multiply for free.
            self._count(1 + len(event.value) // 100, line)
            item = Item(line, self._text(event, line))
        else:
            self._count(1, line)
            children = self._children(depth + 1)
            if isinstance(event, yaml.SequenceStartEvent):
                item = Item(line, [child for child in children if child.value is not None])
            else:
                item = Item(line, self._mapping(children))
        if event.anchor:
            self._anchors[event.anchor] = item, self._values - before
        return item

    def _count(self, values: int, line: int) -> None:
        self._values += values
        if self._values > MAX_VALUES:
            raise Unreadable(line, f"with its aliases written out, the file is over the limit of {MAX_VALUES:,} values")

    def _children(self, depth: int) -> Iterator[Item]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield self._item(event, depth)

    def _text(self, event: yaml.ScalarEvent, line: int) -> str | None:
        if "\ufffd" in event.value:
            raise Unreadable(line, "this is not UTF-8; save the file in that encoding")
        if event.style:
            return event.value
        if event.value.startswith(_TYPOGRAPHIC_QUOTES):
            raise Unreadable(line, 'typographic quotes, as pasted from a web page; retype them as "')
        if event.value.startswith("\xa0") or ":\xa0" in event.value:
            raise Unreadable(line, "a non-breaking space, as pasted from a web page; retype the spaces")
        return None if event.value in _NOTHING else event.value

    def _mapping(self, children: Iterator[Item]) -> dict[str, Item]:
        own: dict[str, Item] = {}
        merged: dict[str, Item] = {}
        for (line, key), (_, value) in zip(children, children, strict=True):
            if not isinstance(key, str):
                self._flaws.append(Flaw(line, "a key must be a word"))
            elif key in own:
                self._flaws.append(Flaw(line, f"duplicate key {key[:80]!r}, first on line {own[key].line}; keep one"))
            elif key == "<<":
                for source in [item.value for item in value] if isinstance(value, list) else [value]:
                    if not isinstance(source, dict):
                        raise Unreadable(line, "<< takes the alias of a section, as in `<<: *common`")
                    merged = source | merged
            else:
                own[key] = Item(line, value)
        return merged | own
