"""raccoon shims: write look-alikes of qsub, qstat, qdel and srun."""

import argparse
import os
import pathlib
import shlex

from raccoon.cli.command import Parser, say
from raccoon.cli.shims import MARK, SHIMS, is_shim
from raccoon.cli.wrapper import standalone_script
from raccoon.model.errors import RaccoonError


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
        path.write_bytes(os.fsencode(standalone_script(f"shims.{path.name}:main", MARK)))
        mode = path.stat().st_mode
        path.chmod(mode | (mode & 0o444) >> 2)
        print(path)
    if str(folder) not in os.get_exec_path():
        say(f"to use them: export PATH={shlex.quote(str(folder))}:$PATH")
    return 0
