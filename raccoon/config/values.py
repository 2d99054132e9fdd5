"""The kinds of value that settings hold. Every scalar arrives as text, and these types give it meaning."""

from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

from ClusterShell.NodeSet import RESOLVER_NOGROUP as NO_GROUPS
from ClusterShell.NodeSet import NodeSet, NodeSetException
from pydantic import BaseModel, BeforeValidator, ConfigDict, PlainValidator, StringConstraints

from raccoon.model.errors import RaccoonError
from raccoon.model.units import parse_seconds, parse_size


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
    host, _, port = text.rpartition(":")
    if not host or not port.isascii() or not port.isdigit() or int(port) > 65535:
        raise RaccoonError(f"{text!r} is not an address; write HOST:PORT, such as 127.0.0.1:8649")
    return HostPort(host.strip("[]"), int(port))


def _expand_names(value: object) -> object:
    patterns = value if isinstance(value, list | tuple) else [value]
    try:
        return tuple(NodeSet.fromlist(patterns, resolver=NO_GROUPS))
    except (NodeSetException, TypeError):
        raise ValueError(f"{value!r} is not a node name or a range such as n[0-3]") from None


Address = Annotated[HostPort, from_text(parse_address)]
Seconds = Annotated[float, from_text(parse_seconds)]
Size = Annotated[int, from_text(parse_size)]
# Safe in Wiki records, Ganglia XML and file names.
Word = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]{0,62}$")]
NodeNames = Annotated[tuple[Word, ...], BeforeValidator(_expand_names)]
