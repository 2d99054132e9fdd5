"""Waiting for jobs to end, with a progress bar on a terminal."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

from raccoon.cli.command import REFUSED, say
from raccoon.client import listing
from raccoon.client.connection import Connection
from raccoon.model.text import counted

_TIMEOUT_STATUS = 124  # as timeout(1) gives
_MOST_FAILURES_NAMED = 10


def wait_for_jobs(connection: Connection, ids: Sequence[str], quiet: bool = False) -> list[dict[str, Any]]:
    """Returns the finished jobs, having named those that did not complete."""
    try:
        if sys.stderr.isatty() and not quiet:
            _wait_with_bar(connection, ids)
        else:
            listing.wait_for(connection, ids)
    except KeyboardInterrupt:
        say(f"stopped waiting, but the job goes on; `cmcancel {' '.join(ids[:5])}` ends it")
        raise
    jobs = list(listing.each_job(connection, {"ids": ids}))
    failed = [job for job in jobs if job["state"] != "completed"]
    for job in failed[:_MOST_FAILURES_NAMED]:
        say(f"job {job['id']} {job['state']}: {job['reason']}")
    if len(failed) > _MOST_FAILURES_NAMED:
        say(f"{counted(len(failed), 'job')} in all did not complete")
    return jobs


def _wait_with_bar(connection: Connection, ids: Sequence[str]) -> None:
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

    total = connection.call("wait", ids, -1, 0)
    columns = ("Waiting", BarColumn(), MofNCompleteColumn(), "ended", TimeElapsedColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as progress:
        bar = progress.add_task("", total=total)
        listing.wait_for(connection, ids, on_progress=lambda left: progress.update(bar, completed=total - left))


def exit_status(jobs: Sequence[Mapping[str, Any]]) -> int:
    """As a shell would give it; of an array, the highest. It is 0 only for jobs that completed."""
    return max(map(_status_of, jobs))


def _status_of(job: Mapping[str, Any]) -> int:
    if job["state"] == "completed":
        return 0
    if job["signal"]:
        return 128 + int(job["signal"])
    return int(job["exit_code"] or (_TIMEOUT_STATUS if job["state"] == "timeout" else REFUSED))
