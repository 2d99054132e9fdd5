"""Directives that are written like a command's options, as in every system but LoadLeveler."""

import re
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from raccoon.model.errors import RaccoonError
from raccoon.model.text import TYPOGRAPHIC_DASHES, suggestion
from raccoon.scripts.step import Note, Step
from raccoon.scripts.values import least_of_range

_CURLY_QUOTES = re.compile("(?:^|=)[\u2018\u2019\u201c\u201d]")
_QUOTED = r"""\\.|"[^"]*"|'[^']*'"""


class Option(NamedTuple):
    act: Callable[..., object]  # is given the step, and then each value
    values: int = 1


class Syntax(NamedTuple):
    options: Mapping[str, Option | None]  # None is an option of that system that has no meaning here
    # Splits a word into an option's full name and what is attached to it.
    split: Callable[[str], tuple[str, str | None]]
    comment_within_word: bool = False
    tolerates_stray_words: bool = False


def field(key: str, parse: Callable[[str], object] = str) -> Option:
    def act(step: Step, text: str) -> None:
        if value := parse(text):
            step.set(key, value)
        elif text:
            step.fields.pop(key, None)
        else:
            step.reading.warn("an option with an empty value is ignored")

    return Option(act)


def switch(key: str, value: object = True) -> Option:
    return Option(lambda step: step.set(key, value), 0)


def size(attribute: str, parse: Callable[[str], object]) -> Option:
    return Option(lambda step, text: setattr(step.resize(), attribute, parse(text)))


def second_project(flag: str) -> Option:
    """Some systems have both accounts and projects. This flag counts only where the other is not given."""

    def act(step: Step, text: str) -> None:
        if step.fields.setdefault("project", text) != text:
            step.reading.warn(f"{flag} {text[:40]} is ignored: the job is charged to {step.fields['project']}")

    return Option(act)


def size_range(attribute: str, separator: str) -> Option:
    return Option(lambda step, text: setattr(step.resize(), attribute, least_of_range(step, text, separator)))


# It asks for what Raccoon does anyway.
ALREADY_SO = Option(lambda step: None, 0)
EXCLUSIVE = Option(lambda step: setattr(step.resize(), "exclusive", True), 0)
SHELL = Option(lambda step, text: setattr(step, "shell", text))
WAIT = Option(lambda step: setattr(step, "waits", True), 0)


def split_words(text: str, comment_within_word: bool = False) -> list[str]:
    """As a shell would, but expanding nothing. The quotes of `NAME="a,b"` stay, for the list to be split later."""
    word = re.compile(rf"""\s*((?!#)(?:{_QUOTED}|[^\s"'{"#" * comment_within_word}])+)""")
    words, position = [], 0
    while match := word.match(text, position):
        words.append(re.sub(_QUOTED, _unquote, match[1]))
        position = match.end()
    if text[position:].lstrip()[:1] in ("'", '"'):
        raise RaccoonError("a quote is not closed")
    return words


def _unquote(match: re.Match[str]) -> str:
    text, before = match[0], match.string[: match.start()]
    if text[0] == "\\":
        return text[1]
    is_item = "," in text and before.endswith("=") and not re.fullmatch("--[a-z-]+=", before)
    return text if is_item else text[1:-1]


def read_directives(step: Step, directives: Iterable[Note], syntax: Syntax) -> None:
    for line, text in directives:
        with step.reading.at(line):
            read_words(step, split_words(text, syntax.comment_within_word), syntax)


def read_words(step: Step, given: Iterable[str], syntax: Syntax) -> None:
    reading, words = step.reading, deque(given)
    for word in words:
        if _CURLY_QUOTES.search(word):
            raise RaccoonError(f"{word[:40]} has a typographic quote, as pasted from a web page; retype it")
    while words:
        if not _is_option(words[0]):
            _stray(step, words, syntax)
            continue
        name, attached = syntax.split(words.popleft())
        if (option := syntax.options.get(name)) is None:
            skipped = [name, *([attached] if attached else []), *_plain_words(words)]
            is_known = name in syntax.options or len(name) < 4
            reading.ignore(" ".join(skipped), "" if is_known else suggestion(name[:40], syntax.options))
            continue
        values = [] if attached is None else [attached]
        if values and not option.values:
            # Single letters may be run together; a long option's value is optional.
            if not name.startswith("--"):
                words.appendleft(f"-{attached}")
            values = []
        while len(values) < option.values and words and not _is_option(words[0]):
            values.append(words.popleft())
        # A list may have a blank after a comma.
        while values and values[-1].endswith(",") and words and not _is_option(words[0]):
            values[-1] += words.popleft()
        with reading.at(reading.line, name):
            if len(values) < option.values:
                raise RaccoonError("its value is missing")
            option.act(step, *values)


def _is_option(word: str) -> bool:
    return word.startswith("-") and word[1:2] not in "0123456789"


def _plain_words(words: deque[str]) -> list[str]:
    taken = []
    while words and not _is_option(words[0]):
        taken.append(words.popleft())
    return taken


def _stray(step: Step, words: deque[str], syntax: Syntax) -> None:
    stray = _plain_words(words)
    if pasted := next((word for word in stray if word.startswith(tuple(TYPOGRAPHIC_DASHES))), None):
        raise RaccoonError(f"{pasted[:40]} starts with a typographic dash, as pasted from a web page; retype it")
    text = " ".join(stray)
    if not syntax.tolerates_stray_words or "=" in text:
        raise RaccoonError(f"{text[:40]!r} belongs to no option; quote a value with blanks, and start a comment with #")
    step.reading.warn(f"{text[:40]!r} belongs to no option, and is ignored")


def split_letter(word: str) -> tuple[str, str | None]:
    """`-lnodes=2` is `-l` with its value."""
    return word[:2], word[2:] or None
