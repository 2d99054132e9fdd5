"""What an instance saves in place of settings: the flags of `raccoon up`, and the free ports that it picked."""

from pathlib import Path
from typing import Annotated, TypeVar

from pydantic import Field, PositiveInt, TypeAdapter, ValidationError

from raccoon.instance import Instance
from raccoon.model.errors import RaccoonError

T = TypeVar("T")
_LAYOUT = TypeAdapter(dict[str, PositiveInt | None])
_PORTS = TypeAdapter(dict[str, Annotated[int, Field(gt=0, lt=65536)]])


def read_layout(instance: Instance) -> dict[str, int | None]:
    """The `nodes` and `cpus` that `raccoon up` was last given."""
    return _read(instance.layout_file, _LAYOUT, "give `raccoon up` its flags")


def read_ports(instance: Instance) -> dict[str, int]:
    return _read(instance.ports_file, _PORTS, "the daemon picks new ports at its next start")


def _read(path: Path, form: TypeAdapter[dict[str, T]], then: str) -> dict[str, T]:
    try:
        return form.validate_json(path.read_bytes())
    except FileNotFoundError:
        return {}
    except ValidationError:
        raise RaccoonError(f"{path} is damaged; remove it, and {then}") from None
