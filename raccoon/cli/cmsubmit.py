"""cmsubmit: submit a job."""

import argparse
import functools
import os
import sys
from typing import TYPE_CHECKING, Any, TextIO

from raccoon.cli.command import REFUSED, Parser, connect, print_json, run, say, typed
from raccoon.cli.job_options import add_job_options, job_fields, settle_begin
from raccoon.cli.login_shell import login_shell
from raccoon.cli.script_file import find_script
from raccoon.cli.submitting import Prepare, print_ids, stay_with, submit_steps
from raccoon.client import caller, submission
from raccoon.model.job_lists import parse_array

if TYPE_CHECKING:
    from raccoon.cli.script_jobs import ScriptJobs
    from raccoon.client.connection import Connection


def build_parser() -> Parser:
    parser = Parser(
        "cmsubmit",
        "Submit a job, and print its id. The program starts on the master; bpsh and mpirun take it to the nodes.",
        [
            "cmsubmit -p 1 -t 10 bpsh myprog myargs     one processor for ten minutes",
            "cmsubmit -p 8 -t 2h mpirun ./a.out         an MPI job",
            "cmsubmit -p 4 -t 30 -I                     a shell with four processors",
            "cmsubmit -p 1 -t 90s --wait make check     exit with the job's status",
            "cmsubmit job.sh                            a PBS, Slurm, Grid Engine, LSF or LoadLeveler script",
        ],
        usage="cmsubmit [options] -p PROCESSORS -t TIME program [args]\n       cmsubmit [options] script [args]",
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
    variables = _variables(parser, options.variables)
    script = _read_script(argv, fields, options.quiet)
    if script is None or not script.dialect:
        _require_size_and_time(parser, fields)
    if options.json:
        _print_understood(script, fields | {"argv": argv})
        return 0
    connection = connect()
    if script is None:
        fields["own_variables"] = list(variables)
        job = submission.prepare(argv, caller.own_environment() | variables, settle_begin(fields, options.quiet))
        return _hand_over(connection, lambda index, ids: job, 1, options)
    if options.interactive and len(script.steps) > 1:
        parser.error("a script of several steps cannot be interactive; leave out -I")
    options.wait |= script.steps[0].waits
    return _hand_over(connection, functools.partial(script.prepare, connection, variables), len(script.steps), options)


def _read_script(argv: list[str], fields: dict[str, Any], quiet: bool) -> "ScriptJobs | None":
    if (file := find_script(argv[0], fields.get("workdir"))) is None:
        return None
    from raccoon.cli.script_jobs import ScriptJobs

    script = ScriptJobs(file, argv, fields, quiet)
    return script if script.is_script else None


def _print_understood(script: "ScriptJobs | None", fields: dict[str, Any]) -> None:
    from raccoon.cli.request_view import request_json

    body: dict[str, Any] = {"request": request_json(fields if script is None else script.understood(0))}
    if script is not None and len(script.steps) > 1:
        steps = enumerate(script.steps)
        body["steps"] = [{"step_name": s.name, "request": request_json(script.understood(i))} for i, s in steps]
    print_json(body)


def _hand_over(connection: "Connection", prepare: Prepare, count: int, options: argparse.Namespace) -> int:
    asks = not (options.confirmed or options.quiet) and os.isatty(0)
    # Every step is tried first, so that none starts if a later one would be refused.
    for index in range(count) if options.dry_run or asks or count > 1 else ():
        job = prepare(index, [])
        answer = connection.call("submit", job | {"dry_run": True})
        if options.dry_run or asks:
            _preview(answer, job["argv"], index, sys.stdout if options.dry_run else sys.stderr)
    if options.dry_run:
        return 0
    if asks and not _confirm():
        say("nothing was submitted")
        return REFUSED
    ids = submit_steps(connection, prepare, count, tells_notices=not (options.quiet or asks))
    if not options.quiet:
        print_ids(ids)
    return stay_with(connection, ids, options.interactive, options.wait, options.quiet)


def _command(parser: Parser, options: argparse.Namespace) -> list[str]:
    argv: list[str] = options.command[options.command[:1] == ["--"] :]
    if options.json and not options.dry_run:
        parser.error("--json goes with --dry-run")
    if options.interactive and not argv:
        return [login_shell()]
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


def _variables(parser: Parser, entries: list[str]) -> dict[str, str]:
    variables = {}
    for entry in entries:
        name, has_value, value = entry.partition("=")
        if not name:
            parser.error(f"-v {entry} has no name; write -v NAME=VALUE")
        if has_value:
            variables[name] = value
        elif name not in variables:
            if name not in (environment := caller.own_environment()):
                parser.error(f"-v {name}: that variable is not set; export it, or write -v NAME=VALUE")
            variables[name] = environment[name]
    return variables


def _preview(answer: dict[str, Any], argv: list[str], index: int, file: TextIO) -> None:
    from raccoon.cli.request_view import print_request

    if index:
        print(file=file)
    for notice in answer["notices"]:
        say(notice)
    print_request(answer["job"], argv, file)


def _confirm() -> bool:
    print("Submit this job? [Y/n] ", end="", file=sys.stderr, flush=True)
    line = sys.stdin.buffer.readline()
    return bool(line) and line.strip().lower() in (b"", b"y", b"yes")


def main() -> None:
    run(_submit)
