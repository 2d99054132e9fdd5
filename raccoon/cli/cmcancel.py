"""cmcancel: cancel jobs."""

from raccoon.cli.command import REFUSED, Parser, connect, run, say
from raccoon.client.caller import exact
from raccoon.model.errors import RaccoonError
from raccoon.model.text import counted
from raccoon.node_names import fold


def build_parser() -> Parser:
    parser = Parser(
        "cmcancel",
        "Cancel queued or running jobs. A running job gets TERM, and KILL after a grace period.",
        [
            "cmcancel 12 13",
            "cmcancel --name sweep      your jobs of that name",
            "cmcancel --all             all your jobs",
            "cmcancel --force 12        for an administrator: do not wait for its nodes",
        ],
    )
    parser.add_argument("ids", nargs="*", metavar="ID", help="a job, an array, or a task such as 12_3")
    parser.add_argument("-N", "--name", help="your own jobs with exactly this name")
    parser.add_argument("--all", action="store_true", help="all your own jobs")
    parser.add_argument(
        "--force",
        action="store_true",
        help="administrators: end the jobs now, and drain their nodes that are not known to be clean",
    )
    return parser


def _cancel() -> int:
    parser = build_parser()
    options = parser.read()
    if bool(options.ids) + options.all + (options.name is not None) != 1:
        parser.error("say which jobs to cancel in one way: by id, with --name or with --all")
    if options.force and not options.ids:
        parser.error("--force goes with job ids")
    if not options.ids:
        count = connect().call("cancel_own", options.name and exact(options.name))
        if not count and not options.all:
            raise RaccoonError(f"you have no unfinished job named {options.name!r}; `cmstat` lists the queue")
        say(f"cancelled {counted(count, 'job')}")
        return 0
    answer = connect().call("force_cancel" if options.force else "cancel", options.ids)
    for entry in answer["refused"]:
        say(entry["message"])
    if drained := answer.get("drained"):
        say(f"drained {fold(drained)}; `raccoon resume` returns a node to service")
    return REFUSED if answer["refused"] else 0


def main() -> None:
    run(_cancel)
