"""cmstat: show the queue, and wait for jobs."""

import argparse
import time
from typing import TYPE_CHECKING, Any

from raccoon.cli.command import REFUSED, Parser, connect, print_json, run
from raccoon.client import listing
from raccoon.client.caller import exact
from raccoon.model.states import FINAL, State
from raccoon.model.text import printable

if TYPE_CHECKING:
    from raccoon.client.connection import Connection

_RECENT_SECONDS = 7 * 86400


def build_parser() -> Parser:
    parser = Parser(
        "cmstat",
        "Show the unfinished jobs, or the named jobs in detail, finished ones included.",
        [
            "cmstat                   the queue",
            "cmstat -u $USER -s held  your held jobs",
            "cmstat 12                one job, with its events and what it used",
            "cmstat --all --json      the queue and the last week's jobs, for a program",
            "cmstat --wait 12 13      exit 0 once both have completed",
        ],
    )
    parser.add_argument("ids", nargs="*", metavar="ID", help="a job, an array, or a task such as 12_3")
    parser.add_argument("--all", action="store_true", help="add the jobs that ended in the last seven days")
    for flags, subject in ((("-u", "--user"), "users"), (("-c", "--queue"), "queues"), (("-s", "--state"), "states")):
        parser.add_argument(
            *flags, dest=subject, type=_words, action="extend", default=[], metavar="LIST", help=f"only these {subject}"
        )
    parser.add_json()
    mode = parser.add_mutually_exclusive_group().add_argument
    mode("--wait", action="store_true", help="wait for the jobs; exit 0 only if all completed")
    mode("--outcome", action="store_true", help="print running, success or failed, for workflow tools")
    mode("--why", action="store_true", help="say why a job waits, and when it is expected to start")
    mode("--follow", action="store_true", help="show a job's output as it is written, until it ends")
    return parser


def _words(text: str) -> list[str]:
    return [exact(word.strip()) for word in text.split(",")]


def _stat() -> int:
    parser = build_parser()
    options = parser.read()
    for flag in ("wait", "outcome", "why", "follow"):
        if getattr(options, flag) and not options.ids:
            parser.error(f"--{flag} needs a job id")
    for state in set(options.states) - set(State):
        parser.error(f"there is no state {state!r}; the states are {', '.join(State)}")
    connection = connect()
    if options.follow:
        if len(options.ids) > 1:
            parser.error("--follow takes one job")
        from raccoon.cli.follow import follow

        follow(connection, options.ids[0])
    if options.wait or options.follow:
        from raccoon.cli.waiting import wait_for_jobs

        jobs = wait_for_jobs(connection, options.ids)
        if options.json:
            print_json({"jobs": jobs})
        return 0 if all(job["state"] == State.COMPLETED for job in jobs) else REFUSED
    if options.outcome and options.json:
        print_json({"jobs": [{"id": job_id, "outcome": _outcome(connection, job_id)} for job_id in options.ids]})
    elif options.outcome:
        for job_id in options.ids:
            print(_outcome(connection, job_id))
    elif options.why:
        _explain(connection, options)
    else:
        _show(connection, options)
    return 0


def _outcome(connection: "Connection", job_id: str) -> str:
    states = {job["state"] for job in listing.each_job(connection, {"ids": [job_id]})}
    if not states <= FINAL:
        return "running"
    return "success" if states == {State.COMPLETED} else "failed"


def _explain(connection: "Connection", options: argparse.Namespace) -> None:
    answers = [connection.call("why", job_id) for job_id in options.ids]
    if options.json:
        print_json({"jobs": answers})
    else:
        print("\n".join(printable(f"job {answer['id']} {answer['why']}") for answer in answers))


def _show(connection: "Connection", options: argparse.Namespace) -> None:
    query: dict[str, Any] = {"ids": options.ids, "detail": bool(options.ids)}
    query |= {"users": options.users, "queues": options.queues, "states": options.states}
    query["for_table"] = not options.json
    if options.all or FINAL.intersection(options.states):
        query["since"] = time.time() - _RECENT_SECONDS
    jobs = list(listing.each_job(connection, query))
    if options.json:
        print_json({"jobs": jobs})
        return
    from raccoon.cli.job_view import print_detail, print_queue

    if not jobs or not all("events" in job for job in jobs):
        print_queue(jobs)
        return
    for position, job in enumerate(jobs):
        if position:
            print()
        print_detail(job)


def main() -> None:
    run(_stat)
