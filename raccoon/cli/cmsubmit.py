"""cmsubmit: submit a job."""

import argparse
import os
import sys
from typing import Any

from raccoon.cli.command import REFUSED, Parser, connect, print_json, run, say, typed
from raccoon.cli.job_options import add_job_options, job_fields, settle_begin
from raccoon.client import submission
from raccoon.client.connection import Connection
from raccoon.model.job_lists import parse_array


def build_parser() -> Parser:
    parser = Parser(
        "cmsubmit",
        "Submit a job, and print its id. The program starts on the master; bpsh and mpirun take it to the nodes.",
        [
            "cmsubmit -p 1 -t 10 bpsh myprog myargs     one processor for ten minutes",
            "cmsubmit -p 8 -t 2h mpirun ./a.out         an MPI job",
            "cmsubmit -p 4 -t 30 -I                     a shell with four processors",
            "cmsubmit -p 1 -t 90s --wait make check     exit with the job's status",
        ],
        usage="cmsubmit [options] -p PROCESSORS -t TIME program [args]",
    )
    add_job_options(parser)
    add = parser.add_argument_group("submitting").add_argument
    add("-g", dest="group", metavar="GROUP", help="run under this group, which you must belong to")
    add(
        "-v",
        dest="variables",
        action="append",
        default=[],
        metavar="NAME[=VALUE]",
        help="set one variable, on top of your environment; may be repeated",
    )
    add("-I", dest="interactive", action="store_const", const=True, help="run in this terminal (default: your shell)")
    add(
        "--array",
        type=typed(parse_array),
        metavar="RANGES",
        help="a task per index: 1-100, or 1-99:2%%10 for ten at once",
    )
    add("--hold", action="store_const", const=True, help="submit the job held")
    add("-q", dest="quiet", action="store_true", help="print nothing but errors")
    add("-y", dest="confirmed", action="store_true", help="do not ask for confirmation")
    add("--wait", action="store_true", help="wait, and exit with the job's status")
    add("--dry-run", action="store_true", help="show the request as understood, and submit nothing")
    add("--json", action="store_true", help="with --dry-run: check the syntax alone, and print JSON")
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="program [args]", help="options end here")
    return parser


def _submit() -> int:
    parser = build_parser()
    options = parser.read()
    argv = _command(parser, options)
    fields = job_fields(parser, options)
    fields |= {key: value for key in ("group", "interactive", "hold") if (value := getattr(options, key))}
    if options.array:
        fields["array"] = options.array._asdict()
    _require_size_and_time(parser, fields)
    environment = _environment(parser, options.variables)
    if options.json:
        from raccoon.cli.request_view import request_json

        print_json({"request": request_json(fields, argv)})
        return 0
    connection = connect()
    job = submission.prepare(argv, environment, settle_begin(fields, options.quiet))
    asks = not (options.confirmed or options.quiet) and os.isatty(0)
    if options.dry_run or asks:
        _preview(connection, job, options.dry_run)
        if options.dry_run:
            return 0
        if not _confirm():
            say("nothing was submitted")
            return REFUSED
    answer = connection.call("submit", job)
    if not options.quiet:
        for notice in () if asks else answer["notices"]:
            say(notice)
        print(answer["id"], flush=True)
    return _follow(connection, answer["id"], options)


def _command(parser: Parser, options: argparse.Namespace) -> list[str]:
    argv: list[str] = options.command[options.command[:1] == ["--"] :]
    if options.json and not options.dry_run:
        parser.error("--json goes with --dry-run")
    if options.interactive and not argv:
        import pwd

        return [os.environ.get("SHELL") or pwd.getpwuid(os.getuid()).pw_shell]
    if not argv:
        parser.error("no program was given; name one after the options, or use -I for a shell")
    return argv


def _require_size_and_time(parser: Parser, fields: dict[str, Any]) -> None:
    lacking = []
    if "processors" not in fields and "nodespec" not in fields:
        lacking.append("the number of processors (-p N)")
    if "wall_seconds" not in fields:
        lacking.append("a time limit (-t MINUTES)")
    if lacking:
        parser.error(f"give {' and '.join(lacking)}, before the program's name")


def _environment(parser: Parser, variables: list[str]) -> dict[str, str]:
    environment = submission.own_environment()
    for entry in variables:
        name, has_value, value = entry.partition("=")
        if not name:
            parser.error(f"-v {entry} has no name; write -v NAME=VALUE")
        if has_value:
            environment[name] = value
        elif name not in environment:
            parser.error(f"-v {name}: that variable is not set; export it, or write -v NAME=VALUE")
    return environment


def _preview(connection: Connection, job: dict[str, Any], is_result: bool) -> None:
    from raccoon.cli.request_view import print_request

    answer = connection.call("submit", job | {"dry_run": True})
    for notice in answer["notices"]:
        say(notice)
    print_request(answer["job"], job["argv"], sys.stdout if is_result else sys.stderr)


def _confirm() -> bool:
    print("Submit this job? [Y/n] ", end="", file=sys.stderr, flush=True)
    line = sys.stdin.buffer.readline()
    return bool(line) and line.strip().lower() in (b"", b"y", b"yes")


def _follow(connection: Connection, job_id: str, options: argparse.Namespace) -> int:
    if options.interactive:
        from raccoon.cli.interactive import attach

        return attach(connection, job_id, options.quiet)
    if options.wait:
        from raccoon.cli.waiting import exit_status, wait_for_jobs

        return exit_status(wait_for_jobs(connection, [job_id], options.quiet))
    return 0


def main() -> None:
    run(_submit)
