"""qdel: cancel jobs."""

from raccoon.cli.command import REFUSED, Parser, connect, run, say, typed
from raccoon.client.listing import each_job
from raccoon.model.errors import RaccoonError
from raccoon.model.job import parse_id
from raccoon.model.job_lists import parse_array
from raccoon.scripts.translation import bare_id


def _delete() -> int:
    parser = Parser("qdel", "Cancel Raccoon's jobs by PBS's ids.", ["qdel 12 13", "qdel '14[]' '15[3]'", "qdel all"])
    parser.add_argument("ids", nargs="+", metavar="ID", help="a job, an array, a task, or `all` for all your own")
    parser.add_argument("-t", dest="tasks", type=typed(parse_array), metavar="RANGES", help="only these tasks")
    for flag in ("-a", "-p", "-x"):
        parser.add_argument(flag, action="store_true", help="accepted, with no effect")
    for flag in ("-m", "-W"):
        parser.add_argument(flag, metavar="TEXT", help="accepted, with no effect")
    options = parser.read()
    connection = connect()
    if options.ids in (["all"], ["ALL"]):
        connection.call("cancel_own")
        return 0
    ids = [bare_id(word) for word in options.ids]
    if options.tasks:
        known = (job["id"] for job in each_job(connection, {"ids": ids}))
        spans = [range(first, last + 1, step) for first, last, step in options.tasks.ranges]
        ids = [job_id for job_id in known if any(parse_id(job_id)[1] in span for span in spans)]
        if not ids:
            raise RaccoonError(f"-t names no task of {' '.join(options.ids)}; `qstat -t` lists the tasks")
    refused = connection.call("cancel", ids)["refused"]
    if refused:
        say("\n".join(entry["message"] for entry in refused))
    return REFUSED if refused else 0


def main() -> None:
    run(_delete)
