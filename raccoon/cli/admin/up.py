"""raccoon up: start an instance in the background."""

import argparse
import json
import os
from collections.abc import Callable, Mapping
from typing import Any

from raccoon import instance
from raccoon.cli.admin import daemon_process
from raccoon.cli.command import Parser, positive, say
from raccoon.client.connection import Connection
from raccoon.instance import Instance
from raccoon.model.errors import RaccoonError
from raccoon.model.text import counted
from raccoon.system.files import write_durably

MAX_LOCAL_NODES = 1024
MAX_LOCAL_CPUS = 4096


def _up_to(limit: int) -> Callable[[str], int]:
    def convert(text: str) -> int:
        if text.isascii() and text.isdigit() and not 1 <= float(text) <= limit:
            raise argparse.ArgumentTypeError(f"{text[:20]} is outside the limits of 1 to {limit:,}")
        return positive(text)

    return convert


def build_parser() -> Parser:
    parser = Parser(
        "raccoon up",
        "Start an instance in the background, or restart it with its jobs. It needs neither root nor settings.\n"
        "--nodes and --cpus are remembered for the next start.",
        ["raccoon up", "raccoon up --nodes 4 --cpus 2", "RACCOON_HOME=/tmp/trial raccoon up"],
    )
    parser.add_argument("--nodes", type=_up_to(MAX_LOCAL_NODES), metavar="N", help="make N local nodes, named from n0")
    parser.add_argument("--cpus", type=_up_to(MAX_LOCAL_CPUS), metavar="M", help="processors on each local node")
    return parser


def execute(options: argparse.Namespace) -> int:
    chosen = instance.selected(default=instance.personal())
    layout = {flag: value for flag in ("nodes", "cpus") if (value := getattr(options, flag))}
    # Asked first without the folder's lock, which only the instance's owner can take.
    if not (report := daemon_process.health_if_running(chosen)):
        with daemon_process.sole_starter(chosen):
            if not (report := daemon_process.settle(chosen)):
                _remember(chosen, layout)
                _announce(chosen, "running", daemon_process.start(chosen))
                return 0
    if layout:
        nodes = {node["name"]: node["cpus"] for node in Connection(chosen).call("nodes")}
        _refuse_conflict(layout, nodes, "the running instance", "run `raccoon down` first, or leave the flags out")
    _announce(chosen, "already running", report)
    return 0


def _remember(chosen: Instance, layout: dict[str, int]) -> None:
    if not layout:
        return
    from raccoon.config.loading import read_settings  # slow to import
    from raccoon.config.saved import read_layout

    if listed := read_settings(chosen.settings_file).nodes:
        nodes = {name: entry.cpus for entry in listed for name in entry.names}
        _refuse_conflict(layout, nodes, str(chosen.settings_file), "change `nodes` there, or leave the flags out")
    else:
        write_durably(str(chosen.layout_file), json.dumps(read_layout(chosen) | layout).encode())
        chosen.layout_file.chmod(0o644)


def _refuse_conflict(layout: dict[str, int], cpus_by_node: Mapping[str, int | None], source: str, advice: str) -> None:
    same_names = "nodes" not in layout or set(cpus_by_node) == {f"n{number}" for number in range(layout["nodes"])}
    same_cpus = "cpus" not in layout or set(cpus_by_node.values()) == {layout["cpus"]}
    if not (same_names and same_cpus):
        flags = " ".join(f"--{flag} {value}" for flag, value in layout.items())
        first, cpus = next(iter(cpus_by_node.items()))
        size = counted(cpus, "processor") if cpus else "processors as measured"
        has = f"{counted(len(cpus_by_node), 'node')} ({first} with {size}{', ...' * (len(cpus_by_node) > 1)})"
        raise RaccoonError(f"{flags} conflicts with {source}, which has {has}; {advice}")


def _announce(chosen: Instance, state: str, report: Mapping[str, Any]) -> None:
    say(f"{state} in {chosen.home} (pid {report['pid']}, scheduler {report['scheduler']})")
    for name, address in report["endpoints"].items():
        if address:
            say(f"the status page is at http://{address}/" if name == "web" else f"{name} listens on {address}")
    if chosen.kind == "personal":
        _tell_apart_from_the_system()


def _tell_apart_from_the_system() -> None:
    system = instance.SYSTEM
    if os.path.exists(system.settings_file) or os.path.exists(system.home):
        say("until `raccoon down`, your commands use this instance and not the system's")
        if os.geteuid() == 0:
            say(f"it does not read {system.settings_file}; `systemctl start raccoon` starts the one that does")
