"""raccoon up: start an instance in the background."""

import argparse
import json
import subprocess
import sys
import time

from raccoon import instance
from raccoon.cli.command import Parser, positive, say
from raccoon.client.connection import Connection
from raccoon.model.errors import RaccoonError


def build_parser() -> Parser:
    parser = Parser("raccoon up", "Start an instance in the background.", ["raccoon up --nodes 4 --cpus 2"])
    parser.add_argument("--nodes", type=positive, metavar="N", help="make N local nodes, named from n0")
    parser.add_argument("--cpus", type=positive, metavar="M", help="processors on each local node")
    return parser


def execute(options: argparse.Namespace) -> int:
    chosen = instance.selected(default=instance.personal())
    chosen.logs.mkdir(mode=0o700, parents=True, exist_ok=True)
    if options.nodes or options.cpus:
        chosen.layout_file.write_text(json.dumps({"nodes": options.nodes, "cpus": options.cpus}))
    with (chosen.logs / "daemon.log").open("ab") as log:
        daemon = subprocess.Popen(
            ["env", f"RACCOON_HOME={chosen.home}", sys.executable, "-P", "-m", "raccoon.cli", "serve"],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            cwd="/",
            start_new_session=True,
        )
    while daemon.poll() is None:
        try:
            Connection(chosen, retry_seconds=0).health()
        except RaccoonError:
            time.sleep(0.02)
        else:
            say(f"running in {chosen.home}")
            return 0
    raise RaccoonError(f"the daemon did not start; see {chosen.logs / 'daemon.log'}")
