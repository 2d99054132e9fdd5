"""The small process that forks shepherds, which is nine times quicker than starting Python for each.

A shepherd that has seen a short job out offers to take another, which spares even the fork. If the launcher or that
shepherd dies with a request in hand, the request's descriptors close, and the daemon asks again. The launcher ends
when the daemon does.
"""

import contextlib
import gc
import os
import resource
import select
import signal
import socket
import sys
import traceback

from raccoon.shepherd import attempt, child
from raccoon.shepherd.records import Request
from raccoon.system import processes

_IDLE_SECONDS = 1


def serve(channel_descriptor: int, open_files: int) -> None:
    processes.set_name("rc-launcher")
    # Jobs get the limit that the daemon was started with, not the one that it raised for itself.
    resource.setrlimit(resource.RLIMIT_NOFILE, (open_files, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    child.prepare()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    daemon = socket.socket(fileno=channel_descriptor)
    offers, offering = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)
    # Room for about 40 offers. Descriptors in flight count against the user's limit, and stale offers stay until read.
    offering.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 16384)
    # Collection would touch, and so copy, every page that the shepherds share.
    gc.freeze()
    while request := Request.receive(daemon):
        if not _hand_to_idle_shepherd(offers, request) and os.fork() == 0:
            try:
                daemon.close()
                offers.close()
                _be_shepherd(request, offering)
            except OSError as error:
                print(f"{request.folder}: {error}", file=sys.stderr)
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(0)
        os.close(request.spec)
        os.close(request.control)


def _hand_to_idle_shepherd(offers: socket.socket, request: Request) -> bool:
    with contextlib.suppress(BlockingIOError):
        while True:
            _, (descriptor,), _, _ = socket.recv_fds(offers, 1, 1)
            with socket.socket(fileno=descriptor) as shepherd, contextlib.suppress(OSError):
                request.send(shepherd)
                return True
    return False


def _be_shepherd(request: Request | None, offering: socket.socket) -> None:
    os.setsid()
    processes.become_subreaper()
    at_first = _what_jobs_inherit()
    while request:
        processes.set_name("rc-shepherd")
        is_fit = attempt.see_out(request) and _what_jobs_inherit() == at_first
        request = _await_request(offering) if is_fit else None


def _what_jobs_inherit() -> object:
    """A job, or an administrator who deals with one, can change these for its shepherd too."""
    with open("/proc/self/limits", "rb", buffering=0) as limits:
        return os.getpriority(os.PRIO_PROCESS, 0), os.sched_getaffinity(0), limits.read()


def _await_request(offering: socket.socket) -> Request | None:
    processes.set_name("rc-idle")
    ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with ours:
        with theirs, contextlib.suppress(OSError):
            socket.send_fds(offering, [b"."], [theirs.fileno()])
        select.select([ours], [], [], _IDLE_SECONDS)
        # A request has now either arrived, or is refused to the launcher.
        ours.shutdown(socket.SHUT_RD)
        return Request.receive(ours)
