"""`cmstat --follow`: a job's output as it is written."""

import contextlib
import os
import shutil
import sys
from typing import BinaryIO

from raccoon.cli.command import say
from raccoon.client import listing
from raccoon.client.connection import Connection
from raccoon.model.errors import RaccoonError

# The file may be on another machine's disk, which sends no word of a change.
_LOOK_SECONDS = 0.2


def follow(connection: Connection, job_id: str) -> None:
    """Copy the output and error files to the same streams here, until the job has ended."""
    job, *others = listing.each_job(connection, {"ids": [job_id]})
    if others:
        raise RaccoonError(f"{job_id} is an array; follow one task, such as {job['id']}")
    if job["stdout"] is None:
        raise RaccoonError(f"job {job_id} is interactive, so it has no output file")
    if connection.call("wait", [job_id], -1, 0, "start"):
        say(f"job {job_id} has not started yet; waiting")
    live = 1
    # Until the program runs, a file of the same name is still an earlier job's.
    while job["state"] in ("queued", "held", "starting"):
        listing.wait_for(connection, [job_id], until="start")
        live = connection.call("wait", [job_id], live, _LOOK_SECONDS)
        (job,) = listing.each_job(connection, {"ids": [job_id]})
    if job["started_at"] is None:
        return
    if not os.path.exists(job["stdout"]):
        say(f"cannot find {job['stdout']}; it has been moved or removed, or is out of your reach")
    streams = {job["stderr"]: sys.stderr.buffer, job["stdout"]: sys.stdout.buffer}
    with contextlib.ExitStack() as stack:
        files: dict[str, BinaryIO] = {
            path: stack.enter_context(open(path, "rb")) for path in streams if os.path.isfile(path)
        }
        while True:
            for path, file in files.items():
                shutil.copyfileobj(file, streams[path])
                streams[path].flush()
            if not live:
                return
            live = connection.call("wait", [job_id], live, _LOOK_SECONDS)
