"""Filling in what a submission takes from the calling process. Internal."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from raccoon.client import paths
from raccoon.model.errors import RaccoonError
from raccoon.model.text import from_bytes

Word = str | bytes | os.PathLike[str]


def exact(word: Word) -> str:
    """The word's bytes in the daemon's form of text, whatever this process's locale."""
    return from_bytes(os.fsencode(word))


def current_folder() -> str:
    try:
        real = os.getcwd()
    except FileNotFoundError:
        raise RaccoonError("the current folder has been removed; change to another") from None
    # The name that the user came by, which an automounter on another node knows too.
    logical = os.environ.get("PWD", "")
    return logical if os.path.abspath(logical) == logical and os.path.realpath(logical) == real else real


def own_environment() -> dict[str, str]:
    """The process's variables, less the one that Python adds when it finds itself in the C locale."""
    environment = dict(os.environ)
    if environment.get("LC_CTYPE") == "C.UTF-8":
        with open("/proc/self/environ", "rb") as file:
            given = dict(os.fsdecode(entry).partition("=")[::2] for entry in file.read().split(b"\0"))
        del environment["LC_CTYPE"]
        if "LC_CTYPE" in given:
            environment["LC_CTYPE"] = given["LC_CTYPE"]
    return environment


def resolve_paths(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Make the folders absolute, and mark an output path that names a folder."""
    fields = {key: value for key, value in fields.items() if value is not None}
    for key in ("workdir", "output_folder"):
        if key in fields:
            path = os.fsdecode(fields[key])
            fields[key] = path if os.path.isabs(path) else os.path.normpath(os.path.join(current_folder(), path))
    for key in ("stdout", "stderr"):
        if key in fields:
            path = os.fsdecode(fields[key])
            is_folder = os.path.isdir(os.path.join(fields.get("output_folder") or fields.get("workdir", ""), path))
            fields[key] = os.path.join(path, "") if is_folder else path
    return fields


def exact_fields(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {key: exact(value) if isinstance(value, str | os.PathLike) else value for key, value in fields.items()}


def prepare(argv: Sequence[Word], environment: Mapping[str, str] | None, fields: Mapping[str, Any]) -> dict[str, Any]:
    """The struct for the `submit` method."""
    if isinstance(argv, str | bytes):
        raise RaccoonError("give the command as a list of words, such as ['sh', '-c', 'echo hello']")
    variables = own_environment() if environment is None else dict(map(_decoded, environment.items()))
    job = resolve_paths({**fields, "workdir": fields.get("workdir") or current_folder()})
    job["argv"] = [os.fsdecode(word) for word in argv]
    search_path = variables.get("PATH", os.defpath)
    return {
        "umask": current_umask(),
        "token": os.urandom(16).hex(),
        **exact_fields(job),
        "argv": [exact(word) for word in argv],
        "environment": [exact(f"{name}={value}") for name, value in variables.items()],
        "missing": [exact(sentence) for sentence in paths.missing_paths(job, search_path)],
        "missing_on_master": [exact(sentence) for sentence in paths.missing_step_program(job, search_path)],
    }


def prepare_changes(fields: Mapping[str, Any]) -> dict[str, Any]:
    """The struct for the `alter` and `requeue` methods."""
    changes = resolve_paths(fields)
    if missing := list(paths.missing_new_folders(changes)):
        raise RaccoonError("\n".join(missing))
    return exact_fields(changes)


def _decoded(variable: tuple[str | bytes, object]) -> tuple[str, str]:
    name, value = variable
    return os.fsdecode(name), os.fsdecode(value) if isinstance(value, bytes) else str(value)


def current_umask() -> int:
    # os.umask can only be read by setting it, which another thread might see.
    with open("/proc/self/status", "rb") as file:
        return int(file.read().partition(b"Umask:")[2].split(maxsplit=1)[0], 8)
