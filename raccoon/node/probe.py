"""What `raccoon check` learns of a node, as one line of JSON. It changes nothing.

python -m raccoon.node.probe HOME QUESTIONS
"""

import contextlib
import json
import os
import pwd
import shutil
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator
from typing import Any

from raccoon import __version__
from raccoon.protocol import node_socket

KNOWN_HOSTS = "/etc/ssh/ssh_known_hosts"
_EQUIVALENT_HOSTS = ("/etc/ssh/shosts.equiv", "/etc/hosts.equiv")
_ENOUGH_SESSIONS = 64


def uids(users: Iterable[str]) -> dict[str, int]:
    found = {}
    for user in users:
        with contextlib.suppress(KeyError):
            found[user] = pwd.getpwnam(user).pw_uid
    return found


def fingerprints(folders: Iterable[str]) -> dict[str, list[int]]:
    """Equal on two hosts that mount the same folder."""
    found = {}
    for folder in folders:
        with contextlib.suppress(OSError):
            status = os.stat(folder)
            found[folder] = [status.st_ino, int(status.st_mtime)]
    return found


def effective_options(*argv: str) -> dict[str, str]:
    """What `ssh -G` or `sshd -T` prints, or nothing if it cannot be asked."""
    program = shutil.which(argv[0], path=f"{os.environ.get('PATH', '')}:/usr/sbin:/usr/bin")
    output = subprocess.run([program, *argv[1:]], capture_output=True, text=True).stdout if program else ""
    return dict(line.partition(" ")[::2] for line in output.splitlines())


def knows_key_of(host: str) -> bool:
    return subprocess.run(["ssh-keygen", "-F", host, "-f", KNOWN_HOSTS], capture_output=True).returncode == 0


def _trusted_hosts() -> Iterator[str]:
    for path in _EQUIVALENT_HOSTS:
        with contextlib.suppress(OSError), open(path, encoding="utf-8", errors="replace") as file:
            yield from (line.split()[0] for line in file if line.split())


def _ssh_lacks(master: str) -> Iterator[str]:
    sshd = effective_options("sshd", "-T")
    if sshd.get("hostbasedauthentication") == "no":
        yield "HostbasedAuthentication is off in sshd"
    if int(sshd.get("maxsessions", _ENOUGH_SESSIONS)) < _ENOUGH_SESSIONS:
        yield f"sshd's MaxSessions is only {sshd['maxsessions']}"
    short = master.split(".")[0]
    # A netgroup cannot be seen into.
    names = [host for host in _trusted_hosts() if host.split(".")[0] == short or host.lstrip("+").startswith("@")]
    if not names:
        yield f"{_EQUIVALENT_HOSTS[0]} does not list {master}"
    if not any(map(knows_key_of, {master, *(name for name in names if name[0] not in "+@")})):
        yield f"{KNOWN_HOSTS} has no key for {master}"


def probe(home: str, questions: dict[str, Any]) -> dict[str, Any]:
    try:
        daemon = node_socket.ask(node_socket.folder(home, local=False), {"op": "hello"}).get("version")
    except OSError:
        daemon = None
    return {
        "version": __version__,
        "daemon": daemon,
        "uids": uids(questions["users"]),
        "folders": fingerprints(questions["folders"]),
        "not_executable": [path for path in questions["programs"] if not os.access(path, os.X_OK)],
        "has_scratch": os.access(f"{questions.get('scratch', '/tmp')}/.", os.W_OK),
        "ssh_lacks": list(_ssh_lacks(questions["master"])) if questions["for_everyone"] else [],
        "utc_offset": time.localtime().tm_gmtoff,
        "time": time.time(),
    }


if __name__ == "__main__":
    print(json.dumps(probe(sys.argv[1], json.loads(sys.argv[2]))))
