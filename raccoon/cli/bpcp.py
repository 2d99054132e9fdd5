"""bpcp: copy files to, from and between nodes. It is GNU tar at each end of bpsh, so the same leases apply."""

import argparse
import os.path
import re
import socket
import subprocess
import sys
from typing import NamedTuple

from raccoon.cli import node_lists
from raccoon.cli.command import REFUSED, Parser, run
from raccoon.model.allocation import Allocation, Place

# In the C locale, tar's patterns match any bytes.
_PREAMBLE = r"""
refuse() { printf "bpcp: %s\n" "${RACCOON_NODE:+$RACCOON_NODE:}$path $1" >&2; exit 1; }
path=$1; export LC_ALL=C
"""
_PACK = """
[ -e "$path" ] || refuse "does not exist"
[ ! -d "$path" ] || [ "$4" ] || refuse "is a folder; add -r"
[ -r "$path" ] || refuse "is not readable"
exec tar -cf - --dereference --hard-dereference --no-unquote -C "$2" --add-file="$3"
"""
_UNPACK = """
folder=$2 rename=$3; shift 3
if [ -d "$path" ]; then exec tar -xf - --no-unquote -C "$path" "$@"; fi
[ "$rename" ] || refuse "is not a folder"
[ ! -e "$path" ] || [ -f "$path" ] || refuse "is neither a file nor a folder"
exec tar -xf - --no-unquote -C "$folder" --transform="$rename" "$@"
"""


class Location(NamedTuple):
    places: list[Place]  # none for this host
    path: str

    def command(self, script: str, *words: str) -> list[str]:
        shell = ["sh", "-c", _PREAMBLE + script, "bpcp", self.path, *words]
        numbers = ",".join(str(place.number) for place in self.places)
        return [sys.executable, "-I", "-m", "raccoon.cli.bpsh", numbers, "--", *shell] if self.places else shell

    @property
    def workdir(self) -> str | None:
        """bpsh needs its folder to exist on the node, which should matter only to a relative path."""
        return "/" if os.path.isabs(self.path) else None


def build_parser() -> Parser:
    parser = Parser(
        "bpcp",
        "Copy files as cp does. A path on a node is NODE:PATH, and the target may name several nodes.",
        ["bpcp input.dat 0-3:/tmp/", "bpcp -r n2:/scratch/results .", "bpcp 0:/tmp/a 1:/tmp/b"],
        usage="bpcp [-p] [-r] SOURCE... TARGET",
    )
    parser.add_argument("-p", dest="preserve", action="store_true", help="keep times and modes")
    parser.add_argument("-r", dest="recursive", action="store_true", help="copy folders")
    parser.add_argument("paths", nargs="+", help=argparse.SUPPRESS)
    return parser


def _locate(word: str, allocation: Allocation) -> Location:
    nodes, colon, path = word.partition(":")
    if not colon or not nodes or "/" in nodes:
        return Location([], word)
    return Location(list(dict.fromkeys(node_lists.select_some(nodes, allocation))), path or ".")


def _copy(source: Location, target: Location, options: argparse.Namespace, must_be_folder: bool) -> bool:
    folder, name = os.path.split(source.path.rstrip("/") or "/.")
    # As with cp, `folder/.` stands for what is in the folder.
    folder, name = (source.path, ".") if name == ".." else (folder, name)
    target_folder, target_name = os.path.split(target.path)
    # tar has no way to quote the delimiter, so it is one that names do not hold.
    rename = "\x01".join(["s", "^[^/]*", re.sub(r"([\\&])", r"\\\1", target_name), ""])
    rename = "" if must_be_folder or not target_name else rename
    flags = ["--no-same-owner", *(["-p"] if options.preserve else ["--touch", "--no-same-permissions"])]
    reader, writer = socket.socketpair()
    with writer:
        pack = source.command(_PACK, folder or ".", name, "yes" if options.recursive else "")
        packer = subprocess.Popen(pack, stdin=subprocess.DEVNULL, stdout=writer.fileno(), cwd=source.workdir)
    with reader:
        # A source that is refused has said why, and tar would add a complaint about an empty archive.
        has_data = bool(reader.recv(1, socket.MSG_PEEK))
        unpack = target.command(_UNPACK, target_folder or ".", rename, *flags)
        unpacked = has_data and subprocess.run(unpack, stdin=reader.fileno(), cwd=target.workdir).returncode == 0
        while unpacked and reader.recv(65536):
            pass  # tar stops reading before the archive's padding
        if not unpacked:
            packer.terminate()
    return packer.wait() == 0 and unpacked


def execute(words: list[str]) -> int:
    parser = build_parser()
    # argparse would take the master's number for a flag.
    options = parser.read([re.sub(r"^-1(?=[:,][^/]*)", node_lists.MASTER.name, word) for word in words])
    if len(options.paths) < 2:
        parser.error("name a source and a target")
    allocation = node_lists.own_allocation() or node_lists.whole_cluster()
    if os.environ.get("RACCOON_HOME"):
        os.environ["RACCOON_HOME"] = allocation.home  # it may be relative, and bpsh may run in another folder
    *sources, target = (_locate(word, allocation) for word in options.paths)
    if any(len(source.places) > 1 for source in sources):
        parser.error("a source can be on only one node")
    copied = [_copy(source, target, options, must_be_folder=len(sources) > 1) for source in sources]
    return 0 if all(copied) else REFUSED


def main() -> None:
    run(lambda: execute(sys.argv[1:]))
