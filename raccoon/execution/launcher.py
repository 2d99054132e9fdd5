"""The small process that forks shepherds, which is nine times quicker than starting Python for each.

If it dies with a request in hand, the request's descriptors close, and the node daemon asks again. It ends when the
node daemon does.
"""

import contextlib
import gc
import os
import resource
import signal
import socket
import traceback

from raccoon.execution.program import shortage_reason
from raccoon.execution.records import Control, ShepherdRequest, Status
from raccoon.execution.shepherd import Shepherd
from raccoon.protocol import records
from raccoon.system import processes


def serve(channel_descriptor: int) -> None:
    processes.set_name("rc-launcher")
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    _keep_room_for_jobs()
    # Done once here, so that no shepherd has to.
    records.reader_for(Control)
    processes.boot_id()
    if os.geteuid() == 0:
        os.getgrouplist("root", 0)  # loads the user database's modules
    daemon = socket.socket(fileno=channel_descriptor)
    # Collection would touch, and so copy, every page that the shepherds share.
    gc.freeze()
    while request := ShepherdRequest.receive(daemon):
        with socket.socket(fileno=request.control) as control:
            try:
                pid = os.fork()
            except OSError as error:
                _refuse(control, error)
            else:
                if pid == 0:
                    daemon.close()
                    _be_shepherd(request, control)
        os.close(request.lock)


def _keep_room_for_jobs() -> None:
    """Run into a limit on processes before the jobs do, so that a start waits and no running job's fork fails."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NPROC)
    if soft != resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_NPROC, (soft // 2, hard))


def _refuse(control: socket.socket, error: OSError) -> None:
    with contextlib.suppress(OSError), control.accept()[0] as daemon:
        daemon.sendall(records.to_line(Status(waits_for=shortage_reason(error))))


def _be_shepherd(request: ShepherdRequest, control: socket.socket) -> None:
    try:
        os.setsid()
        processes.set_name("rc-shepherd")
        Shepherd(request, control).run()
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)
