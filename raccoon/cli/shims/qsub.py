"""qsub: submit a PBS script."""

import argparse
import functools
import getopt
import sys

from raccoon.cli.command import Parser, connect, run
from raccoon.cli.login_shell import login_shell
from raccoon.cli.script_file import ScriptFile, find_script
from raccoon.cli.script_jobs import ScriptJobs
from raccoon.cli.submitting import print_ids, stay_with, submit_steps
from raccoon.model.errors import RaccoonError
from raccoon.model.request import MAX_SCRIPT_BYTES

_FLAGS = "a:A:b:c:C:d:D:e:fF:hIj:J:k:l:L:m:M:nN:o:p:P:q:r:R:S:t:T:u:v:Vw:W:xXz"


def build_parser() -> Parser:
    parser = Parser(
        "qsub",
        "Submit a job to Raccoon with PBS's flags, which win over the script's #PBS lines, and print its id.\n"
        "Without a script, it is read from standard input. As in PBS, -h holds the job; --help shows this.",
        ["qsub -l nodes=2:ppn=4,walltime=1:00:00 job.sh", "echo hostname | qsub -N test", "qsub -I -l ncpus=2"],
        usage="qsub [options] [script | -- program [args]]",
    )
    parser.add_argument("words", nargs="*", help=argparse.SUPPRESS)
    return parser


def _submit() -> int:
    parser, words = build_parser(), sys.argv[1:]
    program = words[words.index("--") + 1 :] if "--" in words else []
    try:
        flags, operands = getopt.gnu_getopt(words[: len(words) - len(program)], _FLAGS, ["help", "version"])
    except getopt.GetoptError as error:
        parser.error(str(error))
    given = {flag for flag, _ in flags}
    parser.read([*given & {"--help", "--version"}, *operands[:1]])
    if len(operands) + bool(program) > 1:
        parser.error("name one script; -F gives it arguments")
    interactive = "-I" in given
    if interactive and not program:
        program = [login_shell()]
    file = _script(operands[0] if operands else None, program)
    for_reader = [(flag, value) for flag, value in flags if flag not in ("-I", "-z")]
    jobs = ScriptJobs(file, operands or [file.path], {"interactive": True} if interactive else {}, False, for_reader)
    (step,), connection = jobs.steps, connect()
    step.command = program
    ids = submit_steps(connection, functools.partial(jobs.prepare, connection, {}), 1, tells_notices=True)
    if "-z" not in given:
        print_ids([ids[0] + "[]" * ("array" in step.fields)])
    return stay_with(connection, ids, interactive, step.waits, quiet=False)


def _script(name: str | None, program: list[str]) -> ScriptFile:
    if name is None or name == "-":
        content = b"" if program else sys.stdin.buffer.read(MAX_SCRIPT_BYTES + 1)
        if not program and not content.strip():
            raise RaccoonError("the script on standard input is empty; name a script, or pipe one in")
        return ScriptFile("STDIN", content)
    if (file := find_script(name, None)) is None:
        with open(name, "rb"):
            raise RaccoonError(f"{name} is not a text file; `qsub -- {name}` runs a program")
    return file


def main() -> None:
    run(_submit)
