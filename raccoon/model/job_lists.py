"""Arrays and dependencies as users write them."""

import re

from raccoon.model.errors import RaccoonError
from raccoon.model.job import parse_id
from raccoon.model.request import DEPENDENCY_KINDS, Array, Dependency
from raccoon.model.text import suggestion

_RANGE = re.compile(r"([0-9]{1,9})(?:-([0-9]{1,9})(?::([0-9]{1,9}))?)?")


def parse_array(text: str) -> Array:
    """Read `1-1000:2%20`: indices and ranges joined by commas, then the most tasks to run at once."""
    indices, has_cap, cap = text.strip().partition("%")
    if has_cap and not re.fullmatch(r"0*[1-9][0-9]{0,8}", cap):
        raise RaccoonError(
            f"in the array {text!r}, % must be followed by the most tasks to run at once, as in 1-100%10"
        )
    ranges = []
    for part in indices.split(","):
        match = _RANGE.fullmatch(part.strip())
        if match is None:
            raise RaccoonError(f"{part!r} is not an index or a range; write an array as 1-100, 1-99:2 or 1,5,9")
        first, last, step = int(match[1]), int(match[2] or match[1]), int(match[3] or 1)
        if last < first or step == 0:
            raise RaccoonError(f"the range {part!r} has no tasks; it must count upwards, in steps of 1 or more")
        ranges.append((first, last, step))
    return Array(tuple(ranges), int(cap) if has_cap else None)


def format_array(array: Array) -> str:
    parts = (
        f"{first}" if first == last else f"{first}-{last}" + (f":{step}" if step > 1 else "")
        for first, last, step in array.ranges
    )
    return ",".join(parts) + (f"%{array.max_running}" if array.max_running else "")


def parse_dependencies(text: str) -> tuple[Dependency, ...]:
    """Read `afterok:12:13,singleton`, all of which must hold. `none` is no dependency."""
    dependencies = []
    for part in text.split(",") if text != "none" else ():
        kind, *ids = part.strip().split(":")
        if kind not in DEPENDENCY_KINDS:
            hint = suggestion(kind, DEPENDENCY_KINDS) or ", as in afterok:12:13"
            raise RaccoonError(f"{kind!r} is not one of {', '.join(DEPENDENCY_KINDS)}{hint}")
        if bool(ids) == (kind == "singleton"):
            raise RaccoonError("singleton takes no job ids" if ids else f"{kind} needs a job id, as in {kind}:12")
        for job_id in ids:
            parse_id(job_id)
        dependencies.append(Dependency(kind, tuple(ids)))
    return tuple(dependencies)


def format_dependencies(dependencies: tuple[Dependency, ...]) -> str:
    return ",".join(":".join((kind, *ids)) for kind, ids in dependencies)
