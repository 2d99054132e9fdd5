"""raccoon serve: the daemon in the foreground."""

import argparse

from raccoon import instance
from raccoon.cli.command import Parser


def build_parser() -> Parser:
    return Parser(
        "raccoon serve",
        "Run the daemon in the foreground, logging to standard error. It is also installed as supermon_cm_server.",
        ["raccoon serve", "RACCOON_HOME=/srv/raccoon raccoon serve"],
    )


def execute(options: argparse.Namespace) -> int:
    from raccoon.daemon.app import serve

    serve(instance.selected(default=instance.SYSTEM))
    return 0
