"""Named tuples as JSON objects, for messages and spool files.

A reader ignores keys that it does not know and gives missing ones their defaults, so releases can read each other.
"""

import enum
import functools
import json
import types
import typing
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")
Reader = Callable[[Any], Any]


def to_json(value: Any) -> Any:
    """Turn named tuples, at any depth, into dictionaries."""
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return {name: to_json(item) for name, item in zip(value._fields, value, strict=True)}
    if isinstance(value, list | tuple):
        return [to_json(item) for item in value]
    return value


def from_json(kind: type[T], data: object) -> T:
    """Read what `to_json` gave. Raises ValueError if it does not fit the annotations of `kind`."""
    try:
        return typing.cast(T, reader_for(typing.cast(Any, kind))(data))
    except TypeError as error:
        raise ValueError(str(error)) from None


def to_line(record: tuple[Any, ...]) -> bytes:
    return json.dumps(to_json(record), separators=(",", ":")).encode() + b"\n"


def from_line(kind: type[T], line: bytes) -> T:
    return from_json(kind, json.loads(line))


@functools.cache
def reader_for(kind: Any) -> Reader:
    """Make the function that checks and converts one annotated value."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if kind is Any:
        return lambda data: data
    if origin in (types.UnionType, typing.Union):
        read = reader_for(arguments[0])
        return lambda data: None if data is None else read(data)
    if origin is dict:
        read = reader_for(arguments[1])
        return lambda data: {key: read(item) for key, item in _checked(dict, data).items()}
    if origin is list or (origin is tuple and arguments[-1] is ...):
        read = reader_for(arguments[0])
        return lambda data: origin(map(read, _checked(list, data)))
    if origin is tuple:
        readers = list(map(reader_for, arguments))
        return lambda data: tuple(read(item) for read, item in zip(readers, _checked(list, data), strict=True))
    if issubclass(kind, enum.Enum):
        return typing.cast(Reader, kind)
    if issubclass(kind, tuple):
        fields = {name: reader_for(hint) for name, hint in typing.get_type_hints(kind).items()}
        return lambda data: kind(
            **{key: fields[key](item) for key, item in _checked(dict, data).items() if key in fields}
        )
    return functools.partial(_checked, (int, float) if kind is float else kind)


def _checked(kind: Any, data: object) -> Any:
    if not isinstance(data, kind):
        raise ValueError(f"{data!r:.40} is of the wrong type")
    return data
