"""Writes the table of keys in docs/settings.md from the schema's docstrings: `python tools/settings_reference.py`."""

import typing
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from raccoon.config.schema import Settings
from raccoon.config.shapes import all_keys, annotation_of, shape_of
from raccoon.config.values import Address, HostPort, NodeNames, Seconds, Size, Word
from raccoon.model.units import format_duration, format_size

PAGE = Path(__file__).parent.parent / "docs" / "settings.md"
MARKER = "<!-- What follows is written by tools/settings_reference.py from the docstrings in raccoon/config/. -->\n"
_NAMED_KINDS = {"time": Seconds, "size": Size, "address": Address, "node names": NodeNames, "word": Word}
_PLAIN_KINDS = {bool: "true or false", int: "whole number", float: "number"}


def kind_of(annotation: Any) -> str:
    arguments = typing.get_args(annotation)
    if typing.get_origin(annotation) is Annotated:
        for name, known in _NAMED_KINDS.items():
            if any(note is typing.get_args(known)[1] for note in arguments[1:]):
                return name
        return kind_of(arguments[0])
    if type(None) in arguments:
        return " or ".join(kind_of(option) for option in arguments if option is not type(None))
    shape, inner = shape_of(annotation)
    if shape == "choice":
        return " or ".join(f"`{word}`" for word in inner)
    if shape in ("list", "mapping"):
        return f"{kind_of(inner)}, {'as a list' if shape == 'list' else 'by name'}"
    return "section" if shape == "section" else _PLAIN_KINDS.get(inner, "text")


def default_of(field: FieldInfo, kind: str) -> str:
    if field.is_required():
        return "required"
    value = field.get_default(call_default_factory=True)
    if value in (None, "", (), {}) or isinstance(value, BaseModel):
        return ""
    if kind in ("time", "size"):
        value = format_duration(value) if kind == "time" else format_size(value)
    elif isinstance(value, bool):
        value = str(value).lower()
    elif isinstance(value, dict | tuple) and not isinstance(value, HostPort):
        value = ", ".join(map(str, value))
    return f"`{value}`"


def reference() -> str:
    keys = sorted(all_keys(Settings), key=lambda entry: entry[0].replace("[]", "").split(".")[0])
    rows: dict[str, list[str]] = {"Top-level keys": []}
    sections = {key.split(".")[0].removesuffix("[]") for key, _ in keys if "." in key}
    for key, field in keys:
        kind, top = kind_of(annotation_of(field)), key.split(".")[0].removesuffix("[]")
        if kind == "section" and not field.description:
            continue
        assert field.description, f"the setting {key} has no docstring"
        meaning = " ".join(field.description.split()).replace("|", "\\|")
        row = f"| `{key}` | {kind} | {default_of(field, kind)} | {meaning} |\n"
        rows.setdefault(f"`{top}`" if top in sections else "Top-level keys", []).append(row)
    heading = "| Key | Value | Default | Meaning |\n|---|---|---|---|\n"
    return "".join(f"\n## {title}\n\n{heading}{''.join(lines)}" for title, lines in rows.items())


def page() -> str:
    return PAGE.read_text("utf-8").partition(MARKER)[0] + MARKER + reference()


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
