"""raccoon node: the node daemon in the foreground."""

import argparse

from raccoon import instance
from raccoon.cli.command import Parser


def build_parser() -> Parser:
    parser = Parser(
        "raccoon node",
        "Run the node daemon in the foreground: it serves this machine's metrics, and runs its jobs.\n"
        "Stopping or restarting it harms no job. The master starts the one for its own host.",
        ["raccoon node", "raccoon node --listen 10.0.0.5:2709"],
    )
    parser.add_argument(
        "--listen", metavar="HOST:PORT", help="where to serve metrics; default, node_port on every interface"
    )
    parser.add_argument(
        "--admit", action="store_true", help="for pam_exec: succeed if PAM_USER has a job here, or is an administrator"
    )
    return parser


def execute(options: argparse.Namespace) -> int:
    chosen = instance.selected(default=instance.SYSTEM)
    if options.admit:
        from raccoon.node.admit import admit

        admit(chosen)
        return 0
    from raccoon.node.app import serve

    if options.listen:
        from raccoon.config.values import parse_address

        interface, port = parse_address(options.listen)
    else:
        from raccoon.config.loading import load_settings

        interface, port = "", load_settings(chosen).node_port
    serve(chosen, port, interface)
    return 0
