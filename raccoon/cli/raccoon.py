"""raccoon: run and administer an instance."""

import argparse
import importlib
import sys
from collections.abc import Sequence

from raccoon.cli.command import Parser, run
from raccoon.model.text import suggestion

SUBCOMMANDS = {
    "up": "start an instance in the background",
    "down": "stop it; running jobs go on",
    "status": "show its health, threads and endpoints",
    "check": "check the settings and the surroundings",
    "reload": "apply changed settings",
    "config": "print the configuration for Maui, gmetad or systemd",
    "backup": "copy a live instance, or restore a copy",
    "manual": "write man pages and shell completion",
    "serve": "run the daemon in the foreground",
    "node": "run the node daemon",
    "nodes": "list the nodes",
    "drain": "keep new jobs off nodes",
    "resume": "return drained nodes to service",
    "reserve": "add, list and remove reservations of nodes",
    "batchview": "show the order of waiting jobs, and the reason for it",
    "allocations": "show projects' use against their allocations",
    "acct": "report on finished jobs, or on PBS accounting logs",
    "shims": "write qsub, qstat, qdel and srun look-alikes",
    "nodespec": "explain a node specification",
    "simulate": "replay a workload trace through the scheduler",
}


def build_parser() -> Parser:
    commands = "\n".join(f"  {name:<12} {summary}" for name, summary in SUBCOMMANDS.items())
    parser = Parser(
        "raccoon",
        "Run and administer Raccoon. Users' commands are cmsubmit, cmstat, cmcancel and cmalter.\n\n"
        f"commands:\n{commands}",
        ["raccoon up --nodes 4 --cpus 2", "raccoon status", "raccoon up -h"],
        usage="raccoon COMMAND [options]",
    )
    parser.add_argument("words", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    return parser


def _execute(name: str, words: Sequence[str]) -> int:
    module = importlib.import_module(f"raccoon.cli.admin.{name}")
    status: int = module.execute(module.build_parser().read(words))
    return status


def _dispatch() -> int:
    parser = build_parser()
    words = parser.read().words
    if not words:
        parser.error(f"name a command: {', '.join(SUBCOMMANDS)}")
    if words[0] == "help":
        if len(words) == 1:
            parser.print_help()
            return 0
        words = [words[1], "-h"]
    if words[0] not in SUBCOMMANDS:
        parser.error(f"there is no command {words[0]!r}{suggestion(words[0], SUBCOMMANDS)}")
    return _execute(words[0], words[1:])


def main() -> None:
    run(_dispatch)


def serve() -> None:
    run(lambda: _execute("serve", sys.argv[1:]))
