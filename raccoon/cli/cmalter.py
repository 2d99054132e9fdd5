"""cmalter: hold, release, requeue and change jobs."""

import argparse
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from raccoon.cli.command import REFUSED, Parser, connect, run, say
from raccoon.cli.job_options import add_job_options, job_fields, settle_begin
from raccoon.client import caller, submission
from raccoon.model.errors import Fault, RaccoonError

if TYPE_CHECKING:
    from raccoon.client.connection import Connection


def build_parser() -> Parser:
    parser = Parser(
        "cmalter",
        "Change waiting jobs with cmsubmit's flags, or hold, release or requeue them.",
        [
            "cmalter 12 -t 2h -p 8          a new size and time limit",
            "cmalter 12 --hold              keep it from starting, until --release",
            "cmalter 40_7 --requeue -t 4h   run one task of an array again, with more time",
            "cmalter 12 --depend none       drop its dependencies",
        ],
    )
    parser.add_argument("ids", nargs="+", metavar="ID", help="a job, an array, or a task such as 12_3")
    actions = parser.add_mutually_exclusive_group()
    for action, summary in {
        "hold": "keep a waiting job from starting",
        "release": "let a held job go",
        "requeue": "run a running or finished job again; of an array, every task that has not completed",
        "reject": "administrators: end a waiting job, with a --reason",
        "suspend": "administrators: stop a running job's processes, and free its processors",
        "resume": "administrators: let a suspended job go on",
    }.items():
        actions.add_argument(f"--{action}", dest="action", action="store_const", const=action, help=summary)
    parser.add_argument("--reason", default="", metavar="TEXT", help="with --hold or --reject: what the user is told")
    add_job_options(parser)
    return parser


def _alter() -> int:
    parser = build_parser()
    options = parser.read()
    changes = submission.prepare_changes(settle_begin(job_fields(parser, options)))
    if not changes and not options.action:
        parser.error("say what to change, such as -t 2h, or what to do, such as --hold")
    if options.action == "reject" and not options.reason:
        parser.error("--reject needs a --reason, which the job's owner is told")
    if options.reason and options.action not in ("hold", "reject"):
        parser.error("--reason goes with --hold or --reject")
    refusals = list(_refusals(connect(), options, changes))
    for message in refusals:
        say(message)
    return REFUSED if refusals else 0


def _refusals(connection: "Connection", options: argparse.Namespace, changes: dict[str, Any]) -> Iterator[str]:
    """In an order that never lets a job start with only part of what was asked."""
    for job_id in options.ids:
        try:
            if options.action == "hold":
                _act(connection, options, job_id)
            if changes or options.action == "requeue":
                call = ("requeue", job_id, time.time()) if options.action == "requeue" else ("alter", job_id)
                for notice in connection.call(*call, changes)["notices"]:
                    say(notice)
            if options.action not in (None, "hold", "requeue"):
                _act(connection, options, job_id)
        except RaccoonError as error:
            if error.code is Fault.UNREACHABLE:
                raise
            yield str(error)


def _act(connection: "Connection", options: argparse.Namespace, job_id: str) -> None:
    if options.action in ("suspend", "resume"):
        connection.call(f"{options.action}_job", job_id)
        return
    reason = [] if options.action == "release" else [caller.exact(options.reason)]
    if refused := connection.call(options.action, [job_id], *reason)["refused"]:
        raise RaccoonError(refused[0]["message"])


def main() -> None:
    run(_alter)
