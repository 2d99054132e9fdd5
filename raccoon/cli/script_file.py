"""Telling a job script from any other program. Every submission comes through here, so it imports next to nothing."""

import os
from typing import NamedTuple

from raccoon.model.errors import RaccoonError
from raccoon.model.request import MAX_SCRIPT_BYTES

_HEAD_BYTES = 256


class ScriptFile(NamedTuple):
    path: str  # as the job can find it
    content: bytes  # at most one byte over the limit
    is_executable: bool = False
    is_shadowed: bool = False  # its bare name is also that of a program on the PATH


def find_script(program: str, workdir: str | None) -> ScriptFile | None:
    """The text file of that name, in the job's working directory or else in this one."""
    paths = (os.path.join(workdir or "", program), program)
    path = next(filter(os.path.isfile, paths), None)
    if path is None or not os.access(path, os.R_OK):
        return None
    with open(path, "rb") as file:
        head = file.read(_HEAD_BYTES)
        if head.startswith((b"\xff\xfe", b"\xfe\xff")):
            raise RaccoonError(f"{program} is saved as UTF-16, which no shell reads; save it as UTF-8")
        if b"\0" in head:
            return None
        content = head + file.read(MAX_SCRIPT_BYTES + 1 - len(head))
    is_shadowed = "/" not in program and any(
        os.path.isfile(other := os.path.join(folder, program)) and os.access(other, os.X_OK)
        for folder in os.get_exec_path()
    )
    is_executable = os.access(path, os.X_OK)
    if not (content or is_executable or is_shadowed):
        raise RaccoonError(f"{program} is empty; save the script first")
    return ScriptFile(os.path.abspath(path), content, is_executable, is_shadowed)
