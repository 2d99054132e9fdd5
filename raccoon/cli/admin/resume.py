"""raccoon resume: return drained nodes to service."""

import argparse

from raccoon.cli import node_lists
from raccoon.cli.command import Parser, connect, say
from raccoon.node_names import fold


def build_parser() -> Parser:
    parser = Parser(
        "raccoon resume",
        "Return drained nodes to service. A node that is down needs no command: it returns by itself.",
        ["raccoon resume n3", "raccoon resume alldrained"],
    )
    parser.add_argument("nodes", nargs="+", metavar="NODES", help="names, ranges, numbers or states")
    return parser


def execute(options: argparse.Namespace) -> int:
    names = node_lists.names_in_cluster(options.nodes)
    connect().call("resume_nodes", names)
    say(f"resumed {fold(names) or 'no node'}")
    return 0
