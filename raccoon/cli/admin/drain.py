"""raccoon drain: keep new jobs off nodes."""

import argparse

from raccoon.cli import node_lists
from raccoon.cli.command import Parser, connect, say
from raccoon.node_names import fold


def build_parser() -> Parser:
    parser = Parser(
        "raccoon drain",
        "Keep new jobs off nodes until `raccoon resume`. Their running jobs go on.",
        ["raccoon drain n3 --reason 'bad DIMM'", "raccoon drain 'n[0-7]'", "raccoon drain n3 --powered-off"],
    )
    parser.add_argument("nodes", nargs="+", metavar="NODES", help="names, ranges, numbers or states")
    parser.add_argument("-r", "--reason", default="", metavar="TEXT", help="shown by `raccoon nodes`")
    parser.add_argument(
        "--powered-off",
        action="store_true",
        help="vouch that nothing runs on these unreachable nodes, so that their jobs may run again at once",
    )
    return parser


def execute(options: argparse.Namespace) -> int:
    names = node_lists.names_in_cluster(options.nodes)
    connect().call("drain", names, options.reason, options.powered_off)
    say(f"drained {fold(names) or 'no node'}")
    return 0
