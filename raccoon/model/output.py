"""Where a job's output goes."""

import functools
import os.path
import re

from raccoon.model.job import NO_TASK, Job
from raccoon.model.text import from_bytes, to_bytes

_PLACEHOLDER = re.compile(r"%([0-9]?[Aa]|[%jxuN])")
# Leaves room for the id within a file name's 255 bytes.
_NAME_BYTES = 200


def output_paths(job: Job) -> tuple[str | None, str | None]:
    """The files for standard output and standard error. An interactive job has none."""
    request = job.request
    if request.interactive:
        return None, None
    stdout, stderr = _path(job, request.stdout, "o"), _path(job, request.stderr, "e")
    return (stderr if request.join == "eo" else stdout), (stdout if request.join == "oe" else stderr)


def has_placeholder(pattern: str) -> bool:
    return _PLACEHOLDER.search(pattern) is not None


def _path(job: Job, pattern: str, letter: str) -> str:
    name = _file_name(job.request.name)
    path = _fill(job, pattern, name) if "%" in pattern else pattern
    if not path or path.endswith("/"):
        path += f"{name}.{letter}{job.id}"
    elif (
        job.task != NO_TASK
        and not {"j", "a"} & {word[-1] for word in _PLACEHOLDER.findall(pattern)}
        and not path.startswith("/dev/")
    ):
        # Otherwise the tasks of an array would overwrite each other.
        path += f"_{job.task}"
    return os.path.join(job.request.output_folder or job.request.workdir, path)


@functools.lru_cache(maxsize=256)
def _file_name(name: str) -> str:
    return from_bytes(to_bytes(name)[:_NAME_BYTES]).replace("/", "_")


def _fill(job: Job, pattern: str, name: str) -> str:
    values = {
        "%": "%",
        "j": job.id,
        "A": str(job.number),
        "a": str(max(job.task, 0)),
        "x": name,
        "u": job.owner.user,
        "N": job.shares[0].node if job.shares else "%N",
    }
    return _PLACEHOLDER.sub(lambda match: values[match[1][-1]].zfill(int(match[1][:-1] or 0)), pattern)
