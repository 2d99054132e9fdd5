"""The struct that `submit` takes, with the limits on each field."""

import re
from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, PlainValidator, StringConstraints

from raccoon.config.values import from_text
from raccoon.model.nodespec import NodeSpec, parse_nodespec
from raccoon.model.request import MAX_SCRIPT_BYTES, Array, Dependency, JobRequest
from raccoon.model.text import to_bytes
from raccoon.model.units import MAX_DURATION_SECONDS, MAX_SIZE_BYTES
from raccoon.system.limits import LARGEST, RESOURCES, UNLIMITED

MAX_PROCESSORS = 10_000_000
# The kernel's limit on one argument or variable.
MAX_WORD_BYTES = 128 * 1024 - 1
_LAST_TIME = 253_370_000_000  # a year short of where datetime ends


def _text(limit_bytes: int, may_hold_nul: bool = False) -> PlainValidator:
    # Not pydantic's own str, which cannot measure text that holds bytes that are not UTF-8.
    def validate(value: object) -> str:
        if not isinstance(value, str):
            raise ValueError("expected a string or base64")
        if len(value) > limit_bytes // 4 and len(to_bytes(value)) > limit_bytes:
            raise ValueError(f"it is over the limit of {limit_bytes:,} bytes")
        if "\0" in value and not may_hold_nul:
            raise ValueError("it holds a NUL byte")
        return value

    return PlainValidator(validate)


def _must(holds: Callable[[Any], object], message: str) -> AfterValidator:
    def validate(value: Any) -> Any:
        if value and not holds(value):
            raise ValueError(message)
        return value

    return AfterValidator(validate)


def _limit_name(name: str) -> str:
    if name not in RESOURCES:
        raise ValueError(f"expected one of {', '.join(RESOURCES)}")
    return name


def _variables(value: Any) -> Any:
    """A struct cannot have every name, so a list of NAME=VALUE is taken too."""
    return [f"{name}={item}" for name, item in value.items()] if isinstance(value, dict) else value


Text = Annotated[str, _text(4096)]
Name = Annotated[str, _text(1024)]
Word = Annotated[str, _text(MAX_WORD_BYTES)]
Folder = Annotated[Text, _must(lambda path: path.startswith("/"), "it must be an absolute path")]
_ADDRESS = r"\w[\w.+%='/-]*(@[\w.-]+)?"
MailAddresses = Annotated[
    Name,
    _must(
        re.compile(f"{_ADDRESS}(,{_ADDRESS}){{0,9}}", re.ASCII).fullmatch,
        "expected mail addresses such as me@lab.example",
    ),
]
JobId = Annotated[str, StringConstraints(max_length=40), Field(coerce_numbers_to_str=True)]
Seconds = Annotated[int, Field(ge=0, le=MAX_DURATION_SECONDS)]
MailEvent = Literal["begin", "end", "abort", "requeue", "suspend"]
LimitName = Annotated[Name, AfterValidator(_limit_name)]
Index = Annotated[int, Field(ge=0, lt=2**31)]


class Struct(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class ArrayFields(Struct):
    ranges: Annotated[tuple[tuple[Index, Index, Annotated[int, Field(gt=0)]], ...], Field(min_length=1)]
    max_running: Annotated[int, Field(gt=0)] | None = None


class DependencyFields(Struct):
    type: Literal["afterok", "afternotok", "afterany", "after", "singleton"]
    jobs: tuple[Name, ...] = ()


class RequestFields(Struct):
    """The parts of a `JobRequest` that a user gives, and may change while the job waits."""

    processors: Annotated[int, Field(ge=0, le=MAX_PROCESSORS)] = 0
    wall_seconds: Seconds = 0
    nodespec: Annotated[NodeSpec, from_text(parse_nodespec)] | None = None
    cpus_per_task: Annotated[int, Field(ge=1, le=MAX_PROCESSORS)] = 1
    memory_bytes: Annotated[int, Field(ge=0, le=MAX_SIZE_BYTES)] = 0
    memory_scope: Literal["job", "node", "process"] = "job"
    cpu_seconds: Seconds = 0
    arch: Name = ""
    os: Name = ""
    resources: Annotated[dict[Name, Annotated[int, Field(gt=0, lt=2**31)]], Field(max_length=64)] = {}
    queue: Name = ""
    project: Name = ""
    name: Name = ""
    begin_at: Annotated[float, Field(ge=0, le=_LAST_TIME)] = 0
    reserve: bool = False
    dependencies: Annotated[tuple[DependencyFields, ...], Field(max_length=10_000)] = ()
    on_node: bool = False
    rerun: bool = False
    mail_events: Annotated[tuple[MailEvent, ...], Field(max_length=10)] = ("end", "abort")
    mail_to: MailAddresses = ""
    workdir: Folder = ""
    output_folder: Folder = ""
    stdout: Text = ""
    stderr: Text = ""
    stdin: Text = ""
    append_output: bool = False
    join: Literal["", "oe", "eo"] = ""

    def applied_to(self, request: JobRequest) -> JobRequest:
        given = {key: getattr(self, key) for key in self.model_fields_set if key in JobRequest._fields}
        if "resources" in given:
            given["resources"] = tuple(sorted(self.resources.items()))
        if "dependencies" in given:
            given["dependencies"] = tuple(Dependency(entry.type, entry.jobs) for entry in self.dependencies)
        if given.get("array"):
            given["array"] = Array(given["array"].ranges, given["array"].max_running)
        return request._replace(**given)


class SubmitFields(RequestFields):
    argv: Annotated[tuple[Word, ...], Field(min_length=1)]
    environment: Annotated[
        tuple[Annotated[Word, _must(lambda entry: "=" in entry[1:], "expected NAME=VALUE")], ...],
        BeforeValidator(_variables),
    ] = ()
    script: Annotated[str, _text(MAX_SCRIPT_BYTES, may_hold_nul=True)] | None = None
    dialect: Literal["", "pbs", "sge", "loadleveler", "lsf", "slurm"] = ""
    umask: Annotated[int, Field(ge=0, le=0o777)] = 0o022
    limits: dict[LimitName, Annotated[int, Field(ge=UNLIMITED, le=LARGEST)]] = {}
    own_variables: tuple[Word, ...] = ()
    group: Name = ""
    array: ArrayFields | None = None
    interactive: bool = False
    hold: bool = False
    dry_run: bool = False
    token: Annotated[str, StringConstraints(min_length=1, max_length=128)] | None = None
    # The daemon never touches users' file systems, so the client says what it could not find there.
    missing: tuple[Word, ...] = ()
    missing_on_master: tuple[Word, ...] = ()
