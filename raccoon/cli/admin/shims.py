"""raccoon shims: write look-alikes of qsub, qstat, qdel and srun."""

import argparse
import os
import pathlib
import shlex
import sys

from raccoon.cli.command import Parser, say
from raccoon.cli.shims import MARK, SHIMS, is_shim
from raccoon.model.errors import RaccoonError

# The longest `#!` line that every supported kernel reads whole.
_LONGEST_FIRST_LINE = 127


def build_parser() -> Parser:
    parser = Parser(
        "raccoon shims",
        f"Write {', '.join(SHIMS)} into a folder, for scripts and tools that call them. Put it on your PATH.",
        ["raccoon shims ~/raccoon-shims && export PATH=~/raccoon-shims:$PATH"],
    )
    parser.add_argument("folder", metavar="DIR", help="it is made if need be; another program is never overwritten")
    return parser


def execute(options: argparse.Namespace) -> int:
    folder = pathlib.Path(options.folder).absolute()
    paths = [folder / name for name in SHIMS]
    if taken := [path.name for path in paths if os.path.lexists(path) and not is_shim(str(path))]:
        raise RaccoonError(f"{folder} already has a {' and a '.join(taken)} that is not Raccoon's; name another folder")
    folder.mkdir(parents=True, exist_ok=True)
    for path in paths:
        source = f"{_first_lines()}\n{MARK}\nfrom raccoon.cli.shims.{path.name} import main\n\nmain()\n"
        path.write_bytes(os.fsencode(source))
        mode = path.stat().st_mode
        path.chmod(mode | (mode & 0o444) >> 2)
        print(path)
    if str(folder) not in os.get_exec_path():
        say(f"to use them: export PATH={shlex.quote(str(folder))}:$PATH")
    return 0


def _first_lines() -> str:
    line = f"#!{sys.executable}"
    if len(line.split()) == 1 and len(os.fsencode(line)) <= _LONGEST_FIRST_LINE:
        return line
    # A command to sh, and a string to Python.
    return f"#!/bin/sh\n'''exec' {shlex.quote(sys.executable)} \"$0\" \"$@\"\n'''"
