"""bpsh: run a command on nodes."""

import contextlib
import os
import re
import sys
import time
from collections.abc import Sequence
from typing import NoReturn

from raccoon import __version__
from raccoon.cli import node_lists
from raccoon.cli.command import Parser, positive, run, say
from raccoon.cli.remote_command import exit_as, launch_here, run_on
from raccoon.client.caller import exact
from raccoon.model.allocation import Allocation
from raccoon.model.errors import RaccoonError
from raccoon.model.text import TYPOGRAPHIC_DASHES
from raccoon.remote.output import Layout

_TAKES_VALUE = re.compile(r"-[aAnNLpsdt]*[bIOE]|--(?:stdin|stdout|stderr)")
_OPTION = re.compile(rf"-(?!1\b).+|[{TYPOGRAPHIC_DASHES}].*")


def build_parser() -> Parser:
    parser = Parser(
        "bpsh",
        "Run a command on nodes, with this folder, environment and input.\n\n"
        "NODES is a comma list of numbers (0,5-10), names (n3,n[5-10]) and states (allup). -1 is the master.\n"
        "Inside a job it may be left out, and the command runs once on each of the job's nodes.\n"
        "`--` says that the next word is the command.",
        ["cmsubmit -p 1 -t 10 bpsh myprog myargs", "bpsh 0 hostname", "bpsh -p 'n[0-3]' uptime", "bpsh -a -d df"],
        usage="bpsh [options] [NODES] command [args]",
    )
    add = parser.add_argument
    add("-a", dest="state", action="store_const", const="allup", help="in place of NODES: those that are up")
    add("-A", dest="state", action="store_const", const="allnotdown", help="in place of NODES: those not down")
    add("-n", dest="no_input", action="store_true", help="give the command empty input")
    add("-N", dest="no_streams", action="store_true", help="forward neither input nor output")
    add("-L", dest="whole_lines", action="store_true", help="keep lines whole")
    add("-p", dest="prefix", action="store_true", help="put the node's number before each line")
    add("-s", dest="sequential", action="store_true", help="show the output node by node")
    add("-d", dest="dividers", action="store_true", help="the same, with a divider before each")
    add("-b", dest="buffer_bytes", type=positive, default=4096, metavar="BYTES", help="the longest line kept whole")
    add("-I", "--stdin", metavar="FILE", help="read input from this file on the node")
    add("-O", "--stdout", metavar="FILE", help="write output to this file on the node")
    add("-E", "--stderr", metavar="FILE", help="write errors to this file on the node")
    add("-t", dest="timed", action="store_true", help="say how long the command took")
    add("-v", action="version", version=f"bpsh {__version__}", help="the same as --version")
    return parser


def _take_options(words: list[str]) -> list[str]:
    """Remove the leading options from `words`."""
    count = 0
    while count < len(words) and words[count] != "--" and _OPTION.fullmatch(words[count]):
        count += 2 if _TAKES_VALUE.fullmatch(words[count]) else 1
    options, words[:count] = words[:count], []
    return options


def _starts_with_nodes(words: Sequence[str], job: Allocation | None) -> bool:
    if len(words) < 2 or words[0] == "--":
        return False
    if job is None or node_lists.is_node_list(words[0], job.places):
        return True
    if "/" in words[0]:
        return False
    import shutil  # slow to import

    if shutil.which(words[0]):
        return False
    # Another job's node is refused as such. If the daemon is away, it is a command that is not found.
    with contextlib.suppress(RaccoonError):
        return node_lists.is_node_list(words[0], node_lists.whole_cluster(patient=False).places)
    return False


def execute(words: list[str]) -> NoReturn:
    parser = build_parser()
    flags = _take_options(words)
    options = parser.read(flags)
    job = node_lists.own_allocation()
    nodes = options.state
    if nodes is None and _starts_with_nodes(words, job):
        nodes = words.pop(0)
        options = parser.read(flags + _take_options(words))
        if options.state:
            parser.error("-a and -A take the place of NODES; give one or the other")
    command = words[1:] if words[:1] == ["--"] else words
    if not command:
        parser.error("name a command")
    if nodes is None and job is None:
        parser.error("outside a job, name the nodes and then the command, as in `bpsh 0 hostname`")
    allocation = job or node_lists.whole_cluster()
    places = node_lists.select_some("all" if nodes is None else nodes, allocation)
    unused = os.devnull if options.no_streams else None
    stdin, stdout, stderr = (
        exact(path) if path else unused for path in (options.stdin, options.stdout, options.stderr)
    )
    layout = Layout(
        options.whole_lines,
        options.prefix,
        options.sequential or options.dividers,
        options.dividers,
        options.buffer_bytes,
    )
    started = time.monotonic()
    launch = launch_here(command)
    launch = launch._replace(program=launch.program._replace(stdin=stdin, stdout=stdout, stderr=stderr))
    status = run_on(allocation, places, launch, layout, reads_input=not options.no_input and stdin is None)
    if options.timed:
        say(f"took {time.monotonic() - started:.3f} s")
    exit_as(status)


def main() -> None:
    run(lambda: execute(sys.argv[1:]))


if __name__ == "__main__":
    sys.argv[0] = "bpsh"
    main()
