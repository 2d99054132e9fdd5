"""raccoon backup: copy a live instance, or restore such a copy."""

import argparse
from pathlib import Path

from raccoon import instance
from raccoon.cli.admin import daemon_process
from raccoon.cli.command import Parser, positive, say
from raccoon.daemon import backups
from raccoon.model.errors import RaccoonError
from raccoon.model.text import counted


def build_parser() -> Parser:
    parser = Parser(
        "raccoon backup",
        "Copy the database and settings of an instance, running or not, into a new folder that only you can read.",
        ["raccoon backup /srv/backup/raccoon-$(date +%F)", "raccoon backup --restore /srv/backup/raccoon-2026-01-31"],
    )
    parser.add_argument("folder", metavar="FOLDER", help="a folder that is empty or does not exist yet")
    parser.add_argument("--restore", action="store_true", help="bring a stopped instance back to the backup in FOLDER")
    parser.add_argument(
        "--next-id", type=positive, metavar="ID", help="with --restore: the next job id, if you know one that is unused"
    )
    return parser


def execute(options: argparse.Namespace) -> int:
    folder = Path(options.folder).absolute()
    if options.restore:
        return _restore(folder, options.next_id)
    if options.next_id:
        build_parser().error("--next-id goes with --restore")
    chosen = instance.selected_even_if_down()
    backups.make(chosen, folder)
    say(f"copied {chosen.home} to {folder}")
    return 0


def _restore(folder: Path, next_id: int | None) -> int:
    # A stopped personal instance is not selected, and the system's must not be overwritten in its place.
    chosen = instance.selected(default=backups.origin(folder))
    with daemon_process.sole_starter(chosen):
        if pid := daemon_process.daemon_pid(chosen):
            raise RaccoonError(f"cannot restore while the daemon (pid {pid}) runs in {chosen.home}; stop it first")
        outcome = backups.restore(folder, chosen, next_id)
    say(f"restored {chosen.home}; the next job id is {outcome.next_id}")
    if outcome.held:
        say(
            f"held {counted(outcome.held, 'job')} that may have run since the backup; "
            "one that is found on a node is taken over, and `cmalter --release` lets any other go"
        )
    if outcome.active:
        say(f"{counted(outcome.active, 'job')} ran at the backup: those still on their nodes go on; the rest are lost")
    for note in outcome.notes:
        say(note)
    return 0
