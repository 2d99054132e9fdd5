"""The flags that describe a job, which `cmsubmit` and `cmalter` share, and the request fields that they give."""

import argparse
import re
import time
from typing import Any, NamedTuple

from raccoon.cli.command import Parser, positive, say, typed
from raccoon.model.errors import RaccoonError
from raccoon.model.job_lists import parse_dependencies
from raccoon.model.nodespec import parse_nodespec
from raccoon.model.units import parse_duration, parse_size

_MAIL_LETTERS = {"b": "begin", "e": "end", "a": "abort"}
_PLAIN_FIELDS = (
    *("processors", "wall_seconds", "cpus_per_task", "queue", "project", "name", "workdir", "output_folder"),
    *("stdout", "stderr", "join", "mail_events", "mail_to", "on_node", "rerun"),
)


def add_job_options(parser: Parser) -> None:
    add = parser.add_argument_group("what the job needs").add_argument
    add("-p", dest="processors", type=positive, metavar="N", help="processors")
    add(
        "-t",
        dest="wall_seconds",
        type=typed(lambda text: parse_duration(text, bare_unit="m")),
        metavar="TIME",
        help="time limit: minutes, or 90s, 2h30m, 1d, HH:MM:SS",
    )
    add(
        "-l",
        dest="resource_lists",
        type=typed(parse_resources),
        action="append",
        default=[],
        metavar="LIST",
        help="resources: nodes=SPEC,mem=4gb,pmem=1gb,cput=1h,walltime=2h,arch=x86_64,os=linux,LICENCE=N",
    )
    add("--cpus-per-task", type=positive, metavar="N", help="processors per MPI rank; sets OMP_NUM_THREADS")
    add("-c", dest="queue", metavar="QUEUE", help="queue")
    add("-A", dest="project", metavar="PROJECT", help="project to charge")

    add = parser.add_argument_group("when it starts").add_argument
    add(
        "-a", dest="begin", type=typed(_begin), metavar="TIME", help="not before: 18:30, +2h, ISO 8601, or PBS's digits"
    )
    add("-R", dest="reserve", choices=("y", "n"), help="y: reserve the processors for that time")
    add(
        "--depend",
        type=typed(parse_dependencies),
        action="extend",
        metavar="KIND:ID...",
        help="wait for other jobs: afterok:12:13, afternotok, afterany, after, or singleton",
    )

    add = parser.add_argument_group("how it runs").add_argument
    add("-N", dest="name", metavar="NAME", help="job name (default: the program's)")
    add("-w", dest="workdir", metavar="DIR", help="working directory (default: the current one)")
    add("--on-node", action="store_const", const=True, help="run the program on the job's first node, not the master")
    add("--rerun", action="store_const", const=True, help="the job may be queued again after a fault")

    add = parser.add_argument_group("output and mail").add_argument
    add("-d", dest="output_folder", metavar="DIR", help="folder for NAME.oID and NAME.eID (default: working directory)")
    add("-o", dest="stdout", metavar="FILE", help="output file; %%j stands for the job id")
    add("-e", dest="stderr", metavar="FILE", help="error file")
    add("-j", dest="join", choices=("oe", "eo"), help="oe: errors go to the output file; eo: the reverse")
    add(
        "-m",
        dest="mail_events",
        type=typed(parse_mail_events),
        metavar="EVENTS",
        help="mail at: b begin, e end, a abort, or n never (default: ae)",
    )
    add("-M", dest="mail_to", metavar="ADDRESS", help="mail address (default: your user name)")


def job_fields(parser: Parser, options: argparse.Namespace) -> dict[str, Any]:
    """Only what was asked for."""
    fields = {key: value for key in _PLAIN_FIELDS if (value := getattr(options, key)) is not None}
    if options.begin is not None:
        fields["begin"] = options.begin
    if options.reserve is not None:
        fields["reserve"] = options.reserve == "y"
    if options.depend is not None:
        fields["dependencies"] = [{"type": kind, "jobs": list(ids)} for kind, ids in options.depend]
    listed: dict[str, Any] = {}
    for resources in options.resource_lists:
        counted = listed.get("resources", {}) | resources.get("resources", {})
        listed |= resources | ({"resources": counted} if counted else {})
    for key, flag in (("wall_seconds", "-t"), ("processors", "-p")):
        if key in fields and listed.get(key, fields[key]) != fields[key]:
            parser.error(f"{flag} and -l disagree; give only one of them")
    return listed | fields


class Begin(NamedTuple):
    raw: str
    moment: float


def _begin(text: str) -> Begin:
    from raccoon.model.start_time import parse_start_time

    return Begin(text, parse_start_time(text, time.time()))


def settle_begin(fields: dict[str, Any], quiet: bool = False) -> dict[str, Any]:
    """The fields as the daemon takes them, having told the user which time was understood."""
    if "begin" not in fields:
        return fields
    from raccoon.model.start_time import describe_start_time

    if not quiet:
        say(f"the job starts no earlier than {describe_start_time(fields['begin'].moment, time.time())}")
    return {key: value for key, value in fields.items() if key != "begin"} | {
        "begin_at": max(0, fields["begin"].moment)
    }


def parse_mail_events(letters: str) -> list[str]:
    if letters == "n":
        return []
    if not letters or set(letters) - set(_MAIL_LETTERS):
        raise RaccoonError(f"{letters!r} is not a set of mail events; use any of b, e and a, or n alone")
    return [event for letter, event in _MAIL_LETTERS.items() if letter in letters]


def parse_resources(text: str) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for item in filter(None, map(str.strip, text.split(","))):
        key, _, value = item.partition("=")
        if not key or not value:
            raise RaccoonError(f"{item!r} is not NAME=VALUE, as in nodes=2:ppn=4 or mem=4gb")
        if key == "nodes":
            fields["nodespec"] = parse_nodespec(value).text
        elif key in ("walltime", "cput"):
            fields["wall_seconds" if key == "walltime" else "cpu_seconds"] = parse_duration(value)
        elif key in ("mem", "pmem"):
            fields |= {"memory_bytes": parse_size(value), "memory_scope": "job" if key == "mem" else "process"}
        elif key in ("arch", "os"):
            fields[key] = value
        elif key in ("procs", "ncpus"):
            fields["processors"] = positive(value)
        elif re.fullmatch(r"[\w.-]+", key, re.ASCII) and value.isdigit():
            fields.setdefault("resources", {})[key] = positive(value)
        else:
            raise RaccoonError(
                f"there is no resource {key!r}; use nodes, mem, pmem, walltime, cput, arch, os or NAME=N"
            )
    return fields
