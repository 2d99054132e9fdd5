"""The table of XML-RPC methods. Nothing is found by attribute lookup.

A method runs on the xmlrpc thread with its caller and then its parameters, which are checked against its annotations.
It returns plain data, or a Future of it, such as `core.wiki.call(...)` gives. It must not wait.
"""

import inspect
import typing
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import pydantic

from raccoon.model.errors import Fault, RaccoonError
from raccoon.model.job import Job
from raccoon.model.text import suggestion


class Caller(NamedTuple):
    """Who the kernel says is calling."""

    uid: int
    gid: int
    user: str
    groups: dict[str, int]
    is_admin: bool

    def require_admin(self, action: str) -> None:
        if not self.is_admin:
            raise RaccoonError(f"only an administrator may {action}", Fault.FORBIDDEN)

    def may_change(self, job: Job) -> bool:
        return self.is_admin or job.owner.uid == self.uid

    def require_owner(self, job: Job, verb: str) -> None:
        if not self.may_change(job):
            raise RaccoonError(
                f"cannot {verb} job {job.id}: it belongs to {job.owner.user}, and you are not an administrator",
                Fault.FORBIDDEN,
            )


class Method:
    def __init__(self, name: str, function: Callable[..., object], waits: bool, brief: bool) -> None:
        self.name, self.waits, self.brief = name, waits, brief
        self._function = function
        self._parameters = list(inspect.signature(function).parameters.values())[1:]
        hints = typing.get_type_hints(function, include_extras=True)
        self._adapters = [pydantic.TypeAdapter[Any](hints[parameter.name]) for parameter in self._parameters]

    def __call__(self, caller: Caller, values: Sequence[object]) -> object:
        required = sum(parameter.default is inspect.Parameter.empty for parameter in self._parameters)
        if not required <= len(values) <= len(self._parameters):
            expected = ", ".join(parameter.name for parameter in self._parameters)
            raise RaccoonError(f"{self.name} takes ({expected}), not {len(values)} parameters", Fault.BAD_CALL)
        return self._function(caller, *(self._check(position, value) for position, value in enumerate(values)))

    def _check(self, position: int, value: object) -> object:
        try:
            return self._adapters[position].validate_python(value)
        except pydantic.ValidationError as error:
            faults = (
                ".".join(map(str, (self._parameters[position].name, *fault["loc"])))
                + ": "
                + fault["msg"].removeprefix("Value error, ")
                for fault in error.errors(include_url=False, include_input=False)[:10]
            )
            raise RaccoonError("\n".join(faults)) from None


class Methods:
    def __init__(self) -> None:
        self._table: dict[str, Method] = {}

    def add(self, name: str, function: Callable[..., object], waits: bool = False, brief: bool = False) -> None:
        """`waits` marks a method whose answer may be long in coming, so that its user's other calls go ahead.

        `brief` marks one whose answer is so short that encoding it costs less than handing it back to this thread.
        """
        self._table[name] = Method(name, function, waits, brief)

    def named(self, name: str) -> Method:
        if name not in self._table:
            raise RaccoonError(f"there is no method {name[:40]!r}{suggestion(name[:40], self._table)}", Fault.BAD_CALL)
        return self._table[name]
