"""bpstat: the nodes' states, in BProc's forms."""

import argparse
import itertools
import sys
import time
from collections.abc import Iterable, Sequence
from typing import Any

from raccoon.cli import node_lists
from raccoon.cli.command import Parser, connect, print_json, run
from raccoon.cli.table import print_table
from raccoon.model.allocation import Allocation, Place
from raccoon.model.errors import RaccoonError
from raccoon.model.node import MASTER_NUMBER
from raccoon.node_names import fold

_UPDATE_SECONDS = 2
_CLEAR_SCREEN = "\x1b[H\x1b[2J"

Node = dict[str, Any]


def build_parser() -> Parser:
    parser = Parser(
        "bpstat",
        "Show the nodes' states. NODES is a comma list of numbers (0,5-10), names (n3,n[5-10]) and states (allup).",
        ["bpstat", "bpstat -l 0-3", "bpstat -t allup", "bpstat -A n3"],
    )
    parser.add_argument("nodes", nargs="*", metavar="NODES", help="default, all")
    for flag, form, summary in (
        ("-c", "compact", "one line for each run of like nodes (the default)"),
        ("-l", "long", "one line for each node"),
        ("-a", "address", "only addresses"),
        ("-s", "state", "only states"),
        ("-n", "number", "only numbers"),
        ("-t", "count", "only how many there are"),
    ):
        parser.add_argument(flag, dest="form", action="store_const", const=form, default="compact", help=summary)
    for flag, order, summary in (
        ("-N", "number", "order by number (the default)"),
        ("-S", "state", "order by state"),
        ("-O", "given", "keep the order given"),
    ):
        parser.add_argument(flag, dest="order", action="store_const", const=order, default="number", help=summary)
    parser.add_argument("-R", dest="reverse", action="store_true", help="reverse the order")
    parser.add_argument("-U", dest="update", action="store_true", help="print again whenever something changes")
    parser.add_argument("-L", dest="locked", action="store_true", help="the same, in place on the screen")
    parser.add_argument(
        "-A", dest="host", metavar="HOST", help="print the number of the node with this name or address"
    )
    parser.add_argument("-p", "-P", dest="pids", action="store_true", help=argparse.SUPPRESS)
    parser.add_json()
    return parser


def _chosen(nodes: Sequence[Node], options: argparse.Namespace) -> list[Node]:
    by_name = {node["name"]: node for node in nodes}
    cluster = Allocation("", "", "", "", [Place(n["name"], n["number"], n["transport"], n["state"]) for n in nodes])
    master = {"name": "master", "number": MASTER_NUMBER, "state": "up", "reason": None, "address": None, "jobs": []}
    places = [place for word in options.nodes or ["all"] for place in node_lists.select(word, cluster)]
    chosen = [master if place is node_lists.MASTER else by_name[place.name] for place in places]
    if options.order != "given":
        chosen.sort(key=lambda node: (node[options.order], node["number"]))
    return chosen[::-1] if options.reverse else chosen


def _number_ranges(numbers: Iterable[int]) -> str:
    """Such as `0-3,7`."""
    runs = itertools.groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0])
    spans = ([number for _, number in run] for _, run in runs)
    return ",".join(f"{span[0]}-{span[-1]}" if len(span) > 1 else str(span[0]) for span in spans)


def _print_compact(nodes: Sequence[Node]) -> None:
    rows = []
    for (state, jobs, reason), alike in itertools.groupby(nodes, lambda n: (n["state"], n["jobs"], n["reason"])):
        names = {node["number"]: node["name"] for node in alike}
        rows.append((_number_ranges(names), fold(names.values()), state, ",".join(jobs), reason))
    print_table(["Node(s)", "Name(s)", "Status", "Jobs", "Reason"], rows, ["Jobs"])


def _print(nodes: Sequence[Node], options: argparse.Namespace) -> None:
    if options.json:
        print_json({"nodes": nodes})
    elif options.form == "compact":
        _print_compact(nodes)
    elif options.form == "long":
        rows = ((n["number"], n["name"], n["address"], n["state"], ",".join(n["jobs"]), n["reason"]) for n in nodes)
        print_table(["Node", "Name", "Address", "Status", "Jobs", "Reason"], rows, ["Jobs"])
    elif options.form == "count":
        print(len(nodes))
    else:
        for node in nodes:
            print("unknown" if node[options.form] is None else node[options.form])


def _number_of(host: str, nodes: Sequence[Node]) -> int:
    for node in nodes:
        if host in (node["name"], node["address"]) or host.split(".")[0] == node["name"]:
            return int(node["number"])
    if host == node_lists.MASTER.name:
        return MASTER_NUMBER
    raise RaccoonError(f"no node has the name or address {host[:80]!r}; `bpstat -l` lists them")


def execute(options: argparse.Namespace) -> int:
    if options.pids:
        raise RaccoonError("-p and -P need BProc's shared process table, which is gone; try `bpsh -p NODES ps x`")
    connection = connect()
    if options.host is not None:
        print(_number_of(options.host, connection.call("nodes")))
        return 0
    shown = None
    while True:
        if (nodes := _chosen(connection.call("nodes"), options)) != shown:
            print(_CLEAR_SCREEN * (options.locked and sys.stdout.isatty()), end="")
            _print(shown := nodes, options)
            sys.stdout.flush()
        if not (options.update or options.locked):
            return 0
        time.sleep(_UPDATE_SECONDS)


def main() -> None:
    run(lambda: execute(build_parser().read()))
