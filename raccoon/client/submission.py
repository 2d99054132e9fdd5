"""Making the structs that submit and alter jobs. Internal."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from raccoon.client import paths
from raccoon.client.caller import Word, current_folder, current_umask, exact, own_environment
from raccoon.model.errors import RaccoonError
from raccoon.system.limits import soft_limits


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
    """The struct for the `submit` method.

    Unless `fields` has `own_variables`, they are those of `environment` that differ from this process's,
    other than Raccoon's own.
    """
    if isinstance(argv, str | bytes):
        raise RaccoonError("give the command as a list of words, such as ['sh', '-c', 'echo hello']")
    inherited = own_environment()
    variables = inherited if environment is None else dict(map(_decoded, environment.items()))
    own_variables = fields.get("own_variables")
    if own_variables is None:
        changed = (name for name, value in variables.items() if inherited.get(name) != value)
        own_variables = [name for name in changed if not name.startswith("RACCOON_")]
    elif isinstance(own_variables, str | bytes):
        raise RaccoonError("give own_variables as a list of names, such as ['OMP_NUM_THREADS']")
    job = resolve_paths({**fields, "workdir": fields.get("workdir") or current_folder()})
    job["argv"] = [os.fsdecode(word) for word in argv]
    search_path = variables.get("PATH", os.defpath)
    return {
        "umask": current_umask(),
        "limits": soft_limits(),
        "token": os.urandom(16).hex(),
        **exact_fields(job),
        "argv": [exact(word) for word in argv],
        "environment": [exact(f"{name}={value}") for name, value in variables.items()],
        "own_variables": [exact(name) for name in own_variables],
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
