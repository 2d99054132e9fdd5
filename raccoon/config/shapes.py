"""Fitting a document to the schema's shape, before its values are given meaning.

An empty key takes its default, a lone value is a list of one, and an unknown key is set aside with the nearest known.
"""

import types
import typing
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, PlainValidator
from pydantic.fields import FieldInfo

from raccoon.config.document import Flaw, Item
from raccoon.model.text import suggestion

MAX_FLAWS = 50
KeyPath = tuple[str | int, ...]
# A key, what is wrong with it, and the earlier key that it clashes with.
Conflict = tuple[KeyPath, str, KeyPath]


def fields_of(section: type[BaseModel]) -> dict[str, FieldInfo]:
    """By the name that the file uses."""
    return {field.alias or name: field for name, field in section.model_fields.items()}


def annotation_of(field: FieldInfo) -> Any:
    return Annotated[field.annotation, *field.metadata] if field.metadata else field.annotation


def shape_of(annotation: Any) -> tuple[str, Any]:
    """("section", its class), ("list" or "mapping", the members' type), ("choice", the words) or ("value", a type)."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Annotated:
        reads_itself = any(isinstance(note, BeforeValidator | PlainValidator) for note in arguments[1:])
        return ("value", annotation) if reads_itself else shape_of(arguments[0])
    if origin in (typing.Union, types.UnionType):
        options = [option for option in arguments if option is not type(None)]
        return shape_of(options[0]) if len(options) == 1 else ("value", annotation)
    if origin in (list, frozenset) or (origin is tuple and arguments[-1] is ...):
        return "list", arguments[0]
    if origin in (dict, Mapping):
        return "mapping", arguments[1]
    if origin is Literal:
        return "choice", arguments
    if origin is None and isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return "section", annotation
    return "value", annotation


def all_keys(annotation: Any, prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Every key below a type, such as `mail.smtp`, `nodes[].cpus` and `queues.NAME.max_time`."""
    shape, inner = shape_of(annotation)
    if shape == "section":
        for name, field in fields_of(inner).items():
            key = f"{prefix}.{name}".removeprefix(".")
            yield key, field
            yield from all_keys(annotation_of(field), key)
    elif shape in ("list", "mapping"):
        yield from all_keys(inner, prefix + ("[]" if shape == "list" else ".NAME"))


def format_path(path: KeyPath) -> str:
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part[:80]}" for part in path).removeprefix(".")


class Fitter:
    def __init__(self, schema: type[BaseModel], flaws: list[Flaw]) -> None:
        self._schema, self._flaws = schema, flaws

    def fit(self, item: Item, annotation: Any, path: KeyPath = ()) -> Any:
        shape, inner = shape_of(annotation)
        value = item.value
        if shape == "section" and isinstance(value, dict | None):
            return self._section(value or {}, inner, path)
        if shape == "mapping" and isinstance(value, dict):
            return {key: self.fit(member, inner, (*path, key)) for key, member in value.items()}
        if shape == "list":
            members = value if isinstance(value, list) else self._as_list(item, inner)
            return [self.fit(member, inner, (*path, position)) for position, member in enumerate(members)]
        if shape == "choice" and isinstance(value, str) and value.lower() in inner:
            return value.lower()
        return _plain(item)

    @staticmethod
    def _as_list(item: Item, member_type: Any) -> list[Item]:
        # Commas outside a node range part the members, as they would with the brackets.
        if isinstance(item.value, str) and "[" not in item.value and shape_of(member_type)[0] != "section":
            return [Item(item.line, word.strip()) for word in item.value.split(",") if word.strip()]
        return [] if item.value is None else [item]

    def _section(self, members: dict[str, Item], section: type[BaseModel], path: KeyPath) -> dict[str, Any]:
        fields, fitted = fields_of(section), {}
        for key, member in members.items():
            if key not in fields:
                if len(self._flaws) <= MAX_FLAWS:
                    where = f" in {format_path(path)}" if path else ""
                    self._flaws.append(Flaw(member.line, f"unknown key {key[:80]!r}{where}{self._hint(key, fields)}"))
            elif member.value is not None:
                fitted[key] = self.fit(member, annotation_of(fields[key]), (*path, key))
        return fitted

    def _hint(self, key: str, fields: dict[str, FieldInfo]) -> str:
        if key.partition(":")[0] in fields:
            return "; put a space after the colon"
        nearest = suggestion(key[:80].lower(), fields)
        homes = [known for known, _ in all_keys(self._schema) if key in (known, known.rpartition(".")[2])]
        if homes:
            return f"{nearest.removesuffix('?')}; if it is {' or '.join(homes[:4])}, check its indentation"
        return nearest or f"; the keys here are {', '.join(sorted(fields))}"


def _plain(item: Item) -> Any:
    if isinstance(item.value, list):
        return [_plain(member) for member in item.value]
    if isinstance(item.value, dict):
        return {key: _plain(member) for key, member in item.value.items()}
    return item.value or ""
