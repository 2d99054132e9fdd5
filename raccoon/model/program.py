"""A program to run, with all that its process is to start with: a job's, or a step's."""

from typing import NamedTuple

# In the environment of all a job's processes.
TAG_VARIABLE = "RACCOON_JOB_TAG"
SCRATCH_VARIABLE = "RACCOON_SCRATCH"


class Program(NamedTuple):
    argv: list[str]
    environment: dict[str, str]
    workdir: str
    umask: int
    limits: dict[str, int]  # soft resource limits
    # Without a file's name, a stream stays as it is.
    stdin: str | None = None
    stdout: str | None = None
    stderr: str | None = None
    append: bool = False
    original: tuple[str, str] | None = None  # a script's own path, and its copy's
    needs_tmpdir: bool = False  # the job's scratch directory becomes TMPDIR, unless the one that it has is usable
    pinned: bool = True  # to the job's cores
