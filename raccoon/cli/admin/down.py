"""raccoon down: stop the daemon."""

import argparse
import os
import select
import time

from raccoon.cli.command import Parser, connect


def build_parser() -> Parser:
    parser = Parser("raccoon down", "Stop the daemon. Running jobs go on.", ["raccoon down --cancel"])
    parser.add_argument("--cancel", action="store_true", help="cancel every job first")
    return parser


def execute(options: argparse.Namespace) -> int:
    connection = connect()
    while options.cancel and connection.call("cancel_all"):
        time.sleep(0.05)
    daemon = os.pidfd_open(connection.health()["pid"])
    connection.call("shutdown")
    select.select([daemon], [], [])
    return 0
