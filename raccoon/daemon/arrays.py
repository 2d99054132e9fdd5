"""The cap on how many tasks of an array run at once."""

from collections.abc import Iterator

from raccoon.daemon.core import Core
from raccoon.model.job import Job
from raccoon.model.reason import Code
from raccoon.model.rules import Quota


def _quotas(job: Job) -> Iterator[Quota]:
    if job.request.array and (cap := job.request.array.max_running):
        yield Quota(
            f"array {job.number}", 1, cap, f"its turn: array {job.number} runs at most {cap} at once", Code.ARRAY_LIMIT
        )


def install(core: Core) -> None:
    core.rules.quotas.append(_quotas)
