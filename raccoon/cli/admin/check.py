"""raccoon check: validate the settings and the surroundings, with or without a daemon."""

import argparse

from raccoon import instance
from raccoon.cli.command import REFUSED, Parser, print_json, say
from raccoon.model.text import printable


def build_parser() -> Parser:
    parser = Parser(
        "raccoon check",
        "Check the settings and the surroundings. It changes nothing, and exits 1 if it finds an error.",
        ["raccoon check", "raccoon check && raccoon reload", "raccoon check --json"],
    )
    parser.add_json()
    return parser


def execute(options: argparse.Namespace) -> int:
    from raccoon.cli.admin.findings import examine  # slow to import

    findings = list(examine(instance.selected_even_if_down()))
    if options.json:
        print_json({"findings": [{"level": level, "message": message} for level, message in findings]})
    else:
        for level, message in findings:
            if level != "error":
                print(f"{level:<8} {printable(message)}", flush=True)
    errors = [message for level, message in findings if level == "error"]
    for message in errors:
        say(f"error: {message}")
    return REFUSED if errors else 0
