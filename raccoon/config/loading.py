"""Reading an instance's settings. A refusal lists every fault that can be found, each with its file and line."""

import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pydantic

from raccoon.config import document
from raccoon.config.conflicts import conflicts
from raccoon.config.document import Flaw, Item
from raccoon.config.nodes import NodeRange
from raccoon.config.saved import read_layout
from raccoon.config.schema import Settings
from raccoon.config.shapes import MAX_FLAWS, Fitter, format_path
from raccoon.config.values import WORD_PATTERN, NameBudget
from raccoon.instance import Instance
from raccoon.model.errors import RaccoonError
from raccoon.model.units import format_size
from raccoon.protocol.node_socket import host_name

MAX_FILE_BYTES = 1024 * 1024
_PLAIN_CAUSES = {
    **dict.fromkeys(("bool_parsing", "bool_type"), "expected true or false"),
    **dict.fromkeys(("int_parsing", "int_type"), "expected a whole number"),
    **dict.fromkeys(("float_parsing", "float_type"), "expected a number, such as 1.5"),
    **dict.fromkeys(("model_type", "dict_type"), "expected `key: value` lines, with a space after each colon"),
    "string_type": "expected a single value",
    "missing": "it is required here",
}


def load_settings(instance: Instance) -> Settings:
    """The settings in force, with `nodes` filled in where the file lists none."""
    settings = read_settings(instance.settings_file)
    return settings if settings.nodes else settings.model_copy(update={"nodes": (_local_nodes(instance),)})


def read_settings(path: Path) -> Settings:
    """What the file says. Without one, every key has its default."""
    flaws: list[Flaw] = []
    try:
        settings = _validate(document.parse(_read(path), flaws), flaws)
        if settings and not flaws:
            return settings
    except document.Unreadable as error:
        flaws.append(error.flaw)
    lines = [f"{path}, line {line}: {cause}" for line, cause in sorted(set(flaws))[:MAX_FLAWS]]
    raise RaccoonError("\n".join(lines + [f"{path} has further faults"] * (len(flaws) > MAX_FLAWS)))


def _read(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        if isinstance(error, FileNotFoundError) and not path.is_symlink():
            return ""
        raise RaccoonError(f"cannot read the settings in {path}: {error.strerror}") from None
    if len(data) > MAX_FILE_BYTES:
        raise RaccoonError(f"{path} is over the limit of {format_size(MAX_FILE_BYTES)}; list nodes as ranges")
    # Bytes that are not UTF-8 do no harm in a comment, and are refused anywhere else.
    return data.decode("utf-8-sig", "replace")


def _validate(root: Item, flaws: list[Flaw]) -> Settings | None:
    values = Fitter(Settings, flaws).fit(root, Settings)
    unsound: set[str | int] = set()
    try:
        settings = Settings.model_validate(values, context=NameBudget())
    except pydantic.ValidationError as error:
        faults = error.errors(include_url=False)
        flaws += [_flaw(root, fault) for fault in faults[: MAX_FLAWS + 1] if not _follows_from_another(fault, faults)]
        # The sound keys may still contradict each other.
        unsound = {fault["loc"][0] for fault in faults if fault["loc"]}
        if not unsound:
            return None
        try:
            sound = {key: value for key, value in values.items() if key not in unsound}
            settings = Settings.model_validate(sound, context=NameBudget())
        except pydantic.ValidationError:
            return None
    # What was set aside as unsound must not be reported as missing too.
    real = (conflict for conflict in conflicts(settings) if conflict[2][0] not in unsound)
    for path, cause, other in itertools.islice(real, MAX_FLAWS + 1):
        pointer = f" (see line {root.line_of(other)})" if other[0] in values else ""
        flaws.append(Flaw(root.line_of(path), f"{format_path(path)}: {cause}{pointer}"))
    return settings


def _follows_from_another(fault: Mapping[str, Any], faults: list[Any]) -> bool:
    """A list whose members were refused is also reported as too short."""
    return fault["type"] == "too_short" and bool(fault["input"]) and len(faults) > 1


def _flaw(root: Item, fault: Mapping[str, Any]) -> Flaw:
    path = tuple(part for part in fault["loc"] if part != "[key]")
    cause = _PLAIN_CAUSES.get(fault["type"]) or fault["msg"].removeprefix("Value error, ")
    if fault.get("ctx", {}).get("pattern") == WORD_PATTERN:
        cause = "expected a word of up to 63 letters, digits, dots, dashes and underscores"
    cause = cause.replace("Input should be", "expected")
    if fault["type"] != "value_error" and isinstance(fault["input"], str):
        cause += f", not {fault['input'][:80]!r}"
    return Flaw(root.line_of(path), f"{format_path(path)}: {cause}" if path else cause)


def _local_nodes(instance: Instance) -> NodeRange:
    layout = read_layout(instance)
    count = layout.get("nodes")
    names = tuple(f"n{number}" for number in range(count)) if count else (host_name(),)
    try:
        return NodeRange(names=names, transport="local", cpus=layout.get("cpus"))
    except pydantic.ValidationError:
        raise RaccoonError(f"the host name {names[0]!r} cannot name a node; use `raccoon up --nodes 1`") from None
