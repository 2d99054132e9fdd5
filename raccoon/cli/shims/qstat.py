"""qstat: list jobs in TORQUE's layouts, which workflow tools parse."""

import argparse
import itertools
import os
import re
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from raccoon.accounting.values import format_seconds
from raccoon.cli.command import Parser, connect, run, say
from raccoon.client.connection import Connection
from raccoon.client.listing import each_job
from raccoon.model.errors import Fault, RaccoonError
from raccoon.model.states import FINAL
from raccoon.model.text import printable
from raccoon.scripts.translation import bare_id

Record = Mapping[str, Any]

UNKNOWN_JOB_STATUS = 153  # as in PBS
# Tools that list every job must see each one end, however seldom they ask.
_FINISHED_SHOWN_SECONDS = 300
_HISTORY_SECONDS = 7 * 86400
_LETTERS = {"queued": "Q", "held": "H", "starting": "R", "running": "R", "suspended": "S", "cleanup": "E"}
_BRIEF = (("Job ID", -25), ("Name", -16), ("User", -15), ("Time Use", 8), ("S", 1), ("Queue", -5))
_WIDE = (
    *(("Job ID", -23), ("Username", -11), ("Queue", -8), ("Jobname", -16), ("SessID", 6), ("NDS", 5), ("TSK", 6)),
    *(("Memory", 9), ("Time", 9), ("S", 1), ("Time", 9)),
)


def build_parser() -> Parser:
    parser = Parser(
        "qstat",
        "List Raccoon's jobs as PBS would. A finished job has the state C.",
        ["qstat", "qstat -u $USER", "qstat -f 12"],
    )
    add = parser.add_argument
    add("words", nargs="*", metavar="ID|QUEUE", help="these jobs, finished or not, or the jobs of these queues")
    add("-f", dest="full", action="store_true", help="every attribute, one to a line")
    add("-a", dest="wide", action="store_true", help="the wide table")
    add("-n", dest="nodes", action="store_true", help="the wide table, with each job's nodes")
    add("-u", dest="users", metavar="LIST", help="the wide table, with only these users")
    add("-r", dest="letters", action="store_const", const="RS", help="the wide table, with only running jobs")
    add("-i", dest="letters", action="store_const", const="QH", help="the wide table, with only waiting jobs")
    add("-t", dest="tasks", action="store_true", help="each task of an array")
    add("-x", dest="history", action="store_true", help="add the jobs that ended in the last seven days")
    add("-l", "-w", dest="_", action="store_true", help="accepted, with no effect")
    return parser


def _stat() -> int:
    # argparse would take -1 for a job. It asks that no line be wrapped, and none ever is.
    words = [word for word in sys.argv[1:] if word != "-1"]
    options = build_parser().read([re.sub("^(-[afilnrtwx]*)1", r"\1", word) for word in words])
    unknown: list[str] = []
    jobs = _selected(connect(), options, unknown)
    jobs = [job for job in (jobs if options.tasks else _folded(jobs)) if _letter(job) in (options.letters or "QHRSEC")]
    if options.full:
        for job in jobs:
            print(f"Job Id: {_pbs_id(job)}")
            print("".join(f"    {key} = {printable(str(value))}\n" for key, value in _attributes(job)))
    elif jobs and (options.wide or options.nodes or options.users or options.letters):
        _print_wide(jobs, options.nodes)
    elif jobs:
        _print_rule(_BRIEF)
        for job in jobs:
            _print_row(_BRIEF, [_pbs_id(job), job["name"], job["user"], _elapsed(job), _letter(job), job["queue"]])
    for word in unknown:
        say(f"Unknown Job Id {word}")
    return UNKNOWN_JOB_STATUS if unknown else 0


def _selected(connection: Connection, options: argparse.Namespace, unknown: list[str]) -> list[Record]:
    users = [user.partition("@")[0] for user in options.users.split(",")] if options.users else []
    named = [word for word in options.words if word[:1].isdigit()]
    jobs: list[Record] = []
    for word in named:
        try:
            jobs += each_job(connection, {"ids": [bare_id(word)], "users": users, "detail": options.full})
        except RaccoonError as error:
            if error.code is Fault.UNREACHABLE:
                raise
            unknown.append(word)
    # A task that is asked for by name is shown by itself.
    options.tasks |= any("_" in bare_id(word) for word in named)
    if len(named) < len(options.words) or not named:
        queues = [queue for word in options.words if word not in named and (queue := word.partition("@")[0])]
        since = time.time() - (_HISTORY_SECONDS if options.history else _FINISHED_SHOWN_SECONDS)
        jobs += each_job(connection, {"since": since, "users": users, "queues": queues})
    return jobs


def _folded(jobs: Sequence[Record]) -> Iterator[Record]:
    """An array is one line, in the state of its most active task."""
    for number, tasks in itertools.groupby(jobs, lambda job: job["id"].partition("_")[0]):
        job = min(tasks, key=lambda task: ("RESQHC".index(_letter(task)), task["state"] == "completed"))
        yield {**job, "id": f"{number}_"} if "_" in job["id"] else job


def _pbs_id(job: Record) -> str:
    number, is_array, task = job["id"].partition("_")
    return f"{number}[{task}]" if is_array else str(number)


def _letter(job: Record) -> str:
    return _LETTERS.get(job["state"], "C")


def _elapsed(job: Record) -> str:
    return format_seconds(max(0, (job["ended_at"] or time.time()) - job["started_at"])) if job["started_at"] else "0"


def _exec_host(job: Record) -> str:
    nodes = itertools.groupby(job["task_nodes"])
    return "+".join(f"{node}/{slot}" for node, slots in nodes for slot, _ in enumerate(slots))


def _exit_status(job: Record) -> int:
    """Never 0 for a job that did not complete."""
    if job["signal"]:
        return 256 + int(job["signal"])
    return int(job["exit_code"] or (0 if job["state"] == "completed" else -1))


def _attributes(job: Record) -> Iterator[tuple[str, object]]:
    host, used = os.uname().nodename, job["started_at"] and job.get("used")
    attributes = {
        "Job_Name": job["name"],
        "Job_Owner": f"{job['user']}@{host}",
        "resources_used.cput": used and format_seconds(used["cpu_seconds"]),
        "resources_used.mem": used and f"{int(used['peak_memory_bytes']) >> 10}kb",
        "resources_used.walltime": job["started_at"] and _elapsed(job),
        "job_state": _letter(job),
        "queue": job["queue"],
        "server": host,
        "Account_Name": job["project"],
        "ctime": time.ctime(job["submitted_at"]),
        "Error_Path": job["stderr"] and f"{host}:{job['stderr']}",
        "exec_host": _exec_host(job) or None,
        "Output_Path": job["stdout"] and f"{host}:{job['stdout']}",
        "Resource_List.ncpus": job["processors"],
        "Resource_List.nodes": job.get("nodespec"),
        "Resource_List.walltime": format_seconds(job["wall_seconds"]),
        "comment": job["reason"],
        "exit_status": _exit_status(job) if job["state"] in FINAL else None,
        "start_time": job["started_at"] and time.ctime(job["started_at"]),
        "comp_time": job["ended_at"] and time.ctime(job["ended_at"]),
    }
    return ((key, value) for key, value in attributes.items() if value is not None)


def _print_wide(jobs: Sequence[Record], with_nodes: bool) -> None:
    print(f"\n{os.uname().nodename}:")
    _print_row(_WIDE, [""] * 7 + ["Req'd", "Req'd", "", "Elap"])
    _print_rule(_WIDE)
    for job in jobs:
        size = [len(set(job["task_nodes"])) or "--", job["processors"], "--", format_seconds(job["wall_seconds"])]
        elapsed = _elapsed(job) if job["started_at"] else "--"
        _print_row(_WIDE, [_pbs_id(job), job["user"], job["queue"], job["name"], "--", *size, _letter(job), elapsed])
        if with_nodes:
            print(f"   {_exec_host(job) or '--'}")


def _print_rule(columns: Sequence[tuple[str, int]]) -> None:
    print(" ".join(_padded(heading, width) for heading, width in columns).rstrip())
    _print_row(columns, ["-" * abs(width) for _, width in columns])


def _print_row(columns: Sequence[tuple[str, int]], cells: Sequence[object]) -> None:
    # Tools split a row at blanks, so a cell holds none.
    words = ("_".join(printable(str(cell)).split()) for cell in cells)
    print(" ".join(_padded(word, width) for word, (_, width) in zip(words, columns, strict=True)).rstrip())


def _padded(text: str, width: int) -> str:
    """A negative width aligns to the left."""
    return text.ljust(-width) if width < 0 else text.rjust(width)


def main() -> None:
    run(_stat)
