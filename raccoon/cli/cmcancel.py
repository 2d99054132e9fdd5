"""cmcancel: cancel jobs."""

from raccoon.cli.command import REFUSED, Parser, connect, run, say


def build_parser() -> Parser:
    parser = Parser(
        "cmcancel",
        "Cancel queued or running jobs. A running job gets TERM, and KILL after a grace period.",
        ["cmcancel 12 13"],
    )
    parser.add_argument("ids", nargs="+", metavar="ID", help="a job, an array, or a task such as 12_3")
    return parser


def _cancel() -> int:
    options = build_parser().read()
    refused = connect().call("cancel", options.ids)["refused"]
    for entry in refused:
        say(entry["message"])
    return REFUSED if refused else 0


def main() -> None:
    run(_cancel)
