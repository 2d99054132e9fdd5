"""raccoon nodes: list the nodes."""

import argparse

from raccoon.cli import node_lists
from raccoon.cli.command import Parser, connect, print_json
from raccoon.cli.table import print_table
from raccoon.model.units import format_size

_MOST_JOBS_SHOWN = 8


def build_parser() -> Parser:
    parser = Parser(
        "raccoon nodes",
        "List the nodes, with their state, its reason, and their jobs.",
        ["raccoon nodes", "raccoon nodes 'n[0-3]' --json", "raccoon nodes allnotup"],
    )
    parser.add_argument("nodes", nargs="*", metavar="NODES", help="names, ranges, numbers or states; default, all")
    parser.add_json()
    return parser


def execute(options: argparse.Namespace) -> int:
    nodes = connect().call("nodes")
    if options.nodes:
        wanted = set(node_lists.names_in_cluster(options.nodes))
        nodes = [node for node in nodes if node["name"] in wanted]
    if options.json:
        print_json({"nodes": nodes})
        return 0
    rows = (
        (
            node["name"],
            node["state"],
            f"{node['cpus_used']}/{node['cpus']}",
            (node["memory_bytes"] and format_size(node["memory_bytes"])) or "",
            ",".join(node["properties"]),
            ",".join(node["jobs"][:_MOST_JOBS_SHOWN]) + ",..." * (len(node["jobs"]) > _MOST_JOBS_SHOWN),
            node["reason"],
        )
        for node in nodes
    )
    print_table(["NODE", "STATE", "CPUS", "MEMORY", "PROPERTIES", "JOBS", "REASON"], rows, ["PROPERTIES", "JOBS"])
    return 0
