"""Showing a request before it is submitted."""

import shlex
from collections.abc import Mapping, Sequence
from typing import Any, TextIO

from raccoon.cli.table import local_time, print_fields
from raccoon.model.nodespec import contradiction, parse_nodespec
from raccoon.model.units import format_duration, format_size

_ALWAYS_PRESENT = (
    *("processors", "nodes", "ppn", "wall_seconds", "memory_bytes", "memory_scope", "queue", "name", "array"),
    *("mail_events", "stdout", "stderr", "join", "begin", "dependencies", "nodespec", "cpus_per_task", "cpu_seconds"),
    *("arch", "os", "resources", "project", "group", "workdir", "output_folder", "mail_to", "reserve", "hold"),
    *("interactive", "on_node", "rerun", "stdin", "dialect", "argv"),
)


def request_json(fields: Mapping[str, Any]) -> dict[str, Any]:
    """The request with no defaults applied: null where nothing was asked for."""
    request = {key: fields.get(key) for key in _ALWAYS_PRESENT}
    if begin := fields.get("begin"):
        request["begin"] = {"raw": begin.raw, "resolved": local_time(begin.moment).replace(" ", "T")}
    if "nodespec" in fields:
        spec = parse_nodespec(fields["nodespec"])
        if fault := contradiction(spec):
            raise fault
        sizes = {group.ppn for group in spec.groups}
        request["processors"] = fields.get("processors", spec.total_processors)
        request["nodes"] = fields.get("nodes", spec.total_nodes)
        request["ppn"] = fields.get("ppn", sizes.pop() if len(sizes) == 1 and "ppn=" in spec.text else None)
    return request


def print_request(job: Mapping[str, Any], argv: Sequence[str], file: TextIO) -> None:
    """`job` is the daemon's answer to a dry run."""
    memory = job["memory_bytes"] and f"{format_size(job['memory_bytes'])} per {job['memory_scope']}"
    print_fields(
        [
            ("Command", shlex.join(argv)),
            ("Name", job["name"]),
            ("Processors", job["processors"]),
            ("Nodes", job["nodespec"]),
            ("Array", job["array"]),
            ("Time limit", format_duration(job["wall_seconds"])),
            ("Memory", memory),
            ("Queue", job["queue"]),
            ("Project", job["project"]),
            ("Group", job["group"]),
            ("Not before", local_time(job["begin_at"])),
            ("Directory", job["workdir"]),
            ("Output", job["stdout"]),
            ("Errors", job["stderr"] if job["stderr"] != job["stdout"] else None),
        ],
        file,
    )
