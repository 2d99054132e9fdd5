"""The kinds of value that settings hold. Every scalar arrives as text, and these types give it meaning."""

import re
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

from ClusterShell.NodeSet import RESOLVER_NOGROUP as NO_GROUPS
from ClusterShell.NodeSet import NodeSet, NodeSetException
from ClusterShell.RangeSet import RangeSetException
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    PlainValidator,
    StringConstraints,
    ValidationInfo,
)

from raccoon.model.errors import RaccoonError
from raccoon.model.units import parse_seconds, parse_size
from raccoon.node_names import MOST_NAMES, most_names

# Safe in Wiki records, Ganglia XML and file names.
WORD_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9._-]{0,62}$"
_NAME_PATTERN = re.compile(r"(?:[\w.,!&^ -]|\[(?:[0-9]{1,18}+(?![0-9])|[,/ -])++\])++", re.ASCII)


class Section(BaseModel):
    """A field's docstring is its entry in the settings reference."""

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)


class HostPort(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def from_text(parse: Callable[[str], Any]) -> PlainValidator:
    """Make a setting's type from a parser that raises RaccoonError."""

    def validate(value: object) -> Any:
        if not isinstance(value, str):
            raise ValueError("expected a single value here")
        try:
            return parse(value)
        except RaccoonError as error:
            raise ValueError(str(error)) from None

    return PlainValidator(validate)


def parse_address(text: str) -> HostPort:
    match = re.fullmatch(r"(?:\[([0-9A-Za-z:.%]+)\]|([0-9A-Za-z._-]+)):([0-9]{1,5})", text.strip())
    if match is None or int(match[3]) > 65535:
        raise RaccoonError(f"{text[:80]!r} is not an address; write HOST:PORT, such as 127.0.0.1:8649")
    return HostPort(match[1] or match[2], int(match[3]))


def _parse_path(text: str) -> str:
    if not text.startswith("/") or "\0" in text:
        raise RaccoonError(f"{text[:80]!r} is not a full path; start it with /")
    return text


def _check_variables(variables: dict[str, str]) -> dict[str, str]:
    for name, value in variables.items():
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
            raise ValueError(f"{name[:80]!r} is not the name of a variable; write NAME: value")
        if "\0" in value:
            raise ValueError(f"the value of {name} holds a NUL, which no variable can")
    return variables


class NameBudget:
    """The context of one validation, so that many large ranges are refused as one huge range is."""

    def __init__(self) -> None:
        self.left = MOST_NAMES


def _expand_names(value: object, info: ValidationInfo) -> object:
    budget = info.context if isinstance(info.context, NameBudget) else NameBudget()
    names: dict[str, None] = {}
    for pattern in value if isinstance(value, list | tuple) else [value]:
        refusal = ValueError(f"{pattern!r:.80} is not a node name or a range such as n[0-3]")
        if not isinstance(pattern, str) or not _NAME_PATTERN.fullmatch(pattern):
            raise refusal
        count = most_names(pattern)
        if count > budget.left:
            raise ValueError(f"with {pattern[:80]!r} the settings are over the limit of {MOST_NAMES:,} node names")
        budget.left -= count
        try:
            names |= dict.fromkeys(
                [pattern] if re.fullmatch(WORD_PATTERN, pattern) else NodeSet(pattern, resolver=NO_GROUPS)
            )
        except (NodeSetException, RangeSetException):
            raise refusal from None
    if not names:
        raise ValueError("it names no node")
    return tuple(names)


Address = Annotated[HostPort, from_text(parse_address)]
FullPath = Annotated[str, from_text(_parse_path)]
# Not a plain validator, which would leave out the bounds that a setting adds.
Seconds = Annotated[float, BeforeValidator(from_text(parse_seconds).func)]
Size = Annotated[int, from_text(parse_size)]
Variables = Annotated[dict[str, str], AfterValidator(_check_variables)]
Word = Annotated[str, StringConstraints(pattern=WORD_PATTERN)]
NodeNames = Annotated[tuple[Word, ...], BeforeValidator(_expand_names)]
