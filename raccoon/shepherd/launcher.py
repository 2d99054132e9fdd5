"""The small process that forks shepherds, which is nine times quicker than starting Python for each.

A request is a spool folder's path, with the folder's held lock and its listening control socket. If the launcher
dies, both close, and the daemon asks a new one. It ends when the daemon does.
"""

import contextlib
import gc
import json
import os
import resource
import signal
import socket
import time
import traceback

from raccoon.shepherd import child, claim, processes, records
from raccoon.shepherd.supervisor import Supervisor

_RETRY_SECONDS = 1


def serve(channel_descriptor: int, open_files: int) -> None:
    processes.set_name("rc-launcher")
    # Jobs get the limit that the daemon was started with, not the one that it raised for itself.
    resource.setrlimit(resource.RLIMIT_NOFILE, (open_files, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    child.prepare()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    channel = socket.socket(fileno=channel_descriptor)
    # Collection would touch, and so copy, every page that the shepherds share.
    gc.freeze()
    while True:
        folder, descriptors, _, _ = socket.recv_fds(channel, 8192, 2)
        if not folder:
            return
        if os.fork() == 0:
            try:
                channel.close()
                _shepherd(os.fsdecode(folder), control=socket.socket(fileno=descriptors[1]))
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(0)
        for descriptor in descriptors:
            os.close(descriptor)


def _shepherd(folder: str, control: socket.socket) -> None:
    os.setsid()
    processes.set_name("rc-shepherd")
    if os.path.exists(f"{folder}/{records.CLAIMED}"):
        _record(folder, claim.sweep(folder))
        return
    with open(f"{folder}/{records.SPEC}", "rb") as file:
        spec = records.Spec(**json.load(file))
    _write_users_files(folder, spec)
    processes.become_subreaper()
    # Kept by name, so that its connections stay open until the result is on disk.
    supervisor = Supervisor(folder, spec, control, claim.claim(folder, spec.tag))
    _record(folder, supervisor.run())


def _write_users_files(folder: str, spec: records.Spec) -> None:
    for name, text in spec.files.items():
        with contextlib.suppress(FileNotFoundError):
            os.unlink(f"{folder}/{name}")
        with open(f"{folder}/{name}", "wb", opener=records.private) as file:
            file.write(text.encode("utf-8", "surrogateescape"))
            os.fchmod(file.fileno(), 0o500)
            os.fchown(file.fileno(), spec.uid, -1)


def _record(folder: str, result: records.Exit) -> None:
    """On a full disk, keep the result until there is room for it."""
    while os.path.isdir(folder):
        try:
            records.write_durably(f"{folder}/{records.EXIT}", records.encode(result))
        except OSError:
            time.sleep(_RETRY_SECONDS)
        else:
            return
