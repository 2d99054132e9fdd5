"""raccoon reserve: add, list and remove reservations of nodes."""

import argparse
import math
import time
from typing import Any

from raccoon.cli.command import Parser, connect, print_json, say, typed
from raccoon.cli.table import local_time, print_table
from raccoon.model.errors import RaccoonError
from raccoon.model.reservation import PERIOD_DAYS
from raccoon.model.start_time import describe_start_time, parse_start_time
from raccoon.model.units import format_duration, parse_duration
from raccoon.node_names import fold
from raccoon.sched.wording import listed

_TERMS = ("name", "start", "seconds", "end", "every", "until", "users", "projects", "reason")


class _Parser(Parser):
    def parse_args(self, args: Any = None, namespace: Any = None) -> Any:
        options = self.parse_intermixed_args(args, namespace)
        if (options.target is None) != (options.action == "list"):
            self.error("write `add NODES`, `remove NAME` or `list`")
        if options.action != "add" and any(getattr(options, key) for key in _TERMS):
            self.error("only `add` takes a reservation's terms")
        if options.action == "add" and (options.seconds is None) == (options.end is None):
            self.error("give either --for or --end")
        if options.until and not options.every:
            self.error("--until needs --every")
        return options


def build_parser() -> Parser:
    parser = _Parser(
        "raccoon reserve",
        "Keep nodes free for maintenance, or for the jobs of named users or projects. Times are as for `cmsubmit -a`.",
        [
            "raccoon reserve add all --start 2031-03-02T08:00 --for 4h --reason 'new switch'",
            "raccoon reserve add 'n[0-3]' --name class --start 14:00 --end 16:00 --every week --users ann,ben",
            "raccoon reserve list",
            "raccoon reserve remove class",
        ],
        usage="raccoon reserve [list | add NODES (--for TIME | --end TIME) [options] | remove NAME]",
    )
    add = parser.add_argument
    add("action", nargs="?", choices=("list", "add", "remove"), default="list", help="default: list")
    add("target", nargs="?", metavar="NODES|NAME", help="nodes, such as n[0-3] or all; or the reservation to remove")
    add("--name", help="its name (default: r1, r2...)")
    add("--start", metavar="TIME", help="when it begins (default: now)")
    add("--for", dest="seconds", type=typed(parse_duration), metavar="TIME", help="how long it lasts, such as 2h")
    add("--end", metavar="TIME", help="when it ends; 16:00 and +2h count from its start")
    add("--every", choices=tuple(PERIOD_DAYS), help="repeat it at the same local time")
    add("--until", metavar="TIME", help="do not begin it again after this")
    add("--users", type=_names, default=[], metavar="LIST", help="users whose jobs may run in it")
    add("--projects", type=_names, default=[], metavar="LIST", help="projects whose jobs may run in it")
    add("--reason", default="", help="shown to users whose jobs wait for it")
    parser.add_json()
    return parser


def _names(text: str) -> list[str]:
    return text.replace(",", " ").split()


def execute(options: argparse.Namespace) -> int:
    if options.action == "add":
        _add(options)
    elif options.action == "remove":
        connect().call("unreserve", options.target)
        say(f"removed reservation {options.target}")
    elif options.json:
        print_json({"reservations": connect().call("reservations")})
    else:
        headings = "NAME", "NODES", "NEXT START", "LENGTH", "REPEATS", "FOR", "REASON"
        print_table(headings, map(_row, connect().call("reservations")), shrink=("NODES", "FOR", "REASON"))
    return 0


def _add(options: argparse.Namespace) -> None:
    now = time.time()
    start = parse_start_time(options.start, now) if options.start else now
    seconds = options.seconds or math.ceil(parse_start_time(options.end, start) - start)
    if seconds <= 0:
        raise RaccoonError("the reservation would end before it starts; check --start and --end")
    terms = {key: getattr(options, key) for key in ("name", "every", "users", "projects", "reason")}
    until = parse_start_time(options.until, now) if options.until else None
    made = connect().call(
        "reserve", terms | {"nodes": options.target, "start": start, "seconds": seconds, "until": until}
    )
    when = "now" if made["next_start"] <= now else describe_start_time(made["next_start"], now)
    say(f"reserved {fold(made['nodes'])} for {format_duration(seconds)} from {when}")
    if jobs := made["jobs_in_the_way"]:
        say(f"running jobs may last into it, and are not stopped: {listed(jobs, 10)}")
    if options.json:
        print_json({"reservations": [made]})
    else:
        print(made["name"])


def _row(one: dict[str, Any]) -> tuple[object, ...]:
    repeats = one["every"] and f"every {one['every']}" + (f" until {local_time(one['until'])}" if one["until"] else "")
    admitted = ", ".join([*one["users"], *(f"project {project}" for project in one["projects"])])
    timing = local_time(one["next_start"]), format_duration(one["seconds"]), repeats
    return one["name"], fold(one["nodes"]), *timing, admitted or "nobody", one["reason"]
