"""Handing prepared jobs to the daemon, and staying with them: what cmsubmit and qsub share."""

import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from raccoon.cli.command import say
from raccoon.model.errors import RaccoonError

if TYPE_CHECKING:
    from raccoon.client.connection import Connection

# Gives the struct for one step of a script, from its index and the ids of the steps before it.
Prepare = Callable[[int, Sequence[str]], dict[str, Any]]


def submit_steps(connection: "Connection", prepare: Prepare, count: int, tells_notices: bool) -> list[str]:
    """If a step is refused, those before it are cancelled."""
    ids: list[str] = []
    try:
        for index in range(count):
            answer = connection.call("submit", prepare(index, ids))
            ids.append(answer["id"])
            for notice in answer["notices"] if tells_notices else ():
                say(notice)
    except RaccoonError:
        if ids:
            say(f"step {len(ids) + 1} was refused, so the earlier ones are being cancelled: {' '.join(ids)}")
            connection.call("cancel", ids)
        raise
    return ids


def print_ids(ids: Sequence[str]) -> None:
    """A caller that saw only a failure would submit the job again, so this one says that it exists."""
    try:
        # Unbuffered, or Python would fail again as it exits.
        os.write(1, "".join(f"{job_id}\n" for job_id in ids).encode())
    except OSError as error:
        raise RaccoonError(
            f"job {' '.join(ids)} was submitted, but its id could not be written: {error.strerror}"
        ) from None


def stay_with(connection: "Connection", ids: Sequence[str], interactive: bool, waits: bool, quiet: bool) -> int:
    """The command's exit status."""
    if interactive:
        from raccoon.cli.interactive import attach

        return attach(connection, ids[0], quiet)
    if waits:
        from raccoon.cli.waiting import exit_status, wait_for_jobs

        return exit_status(wait_for_jobs(connection, ids, quiet))
    return 0
