"""Starting the node daemon: its folder, its lock and its sockets."""

import contextlib
import fcntl
import logging
import os
import socket
import time
from typing import Any

from twisted.internet import reactor as installed_reactor
from twisted.internet.error import CannotListenError
from twisted.internet.protocol import Factory

from raccoon import __version__
from raccoon.instance import Instance
from raccoon.model.errors import Fault, RaccoonError
from raccoon.node.metrics_server import MetricsServer
from raccoon.node.service import NodeService
from raccoon.protocol import node_socket
from raccoon.system import open_files, processes, sockets
from raccoon.system.logs import start_logging

reactor: Any = installed_reactor
log = logging.getLogger(__name__)


def serve(instance: Instance, port: int | None, interface: str = "") -> None:
    """Run until told to stop, which harms no job. Without a port, it is the daemon of the master's host."""
    start_logging("node")
    open_files.raise_limit()
    # Twisted's timers would otherwise follow the wall clock, which can be set.
    reactor.seconds = time.monotonic
    folder = node_socket.folder(str(instance.home), local=port is None)
    try:
        _prepare(folder)
        service = NodeService(reactor, instance, folder, local=port is None)
        metrics = MetricsServer(reactor, service.names)
        if port is None:
            _listen(f"{folder}/metrics.sock", 0o600, metrics)
        else:
            reactor.listenTCP(port, metrics, interface=interface)
        _listen(f"{folder}/{node_socket.CONTROL}", 0o666, service.server)
        service.start()
    except CannotListenError as error:
        raise RaccoonError(
            f"cannot listen on port {port}: {error.socketError.strerror}; free it, or use --listen"
        ) from None
    except OSError as error:
        raise RaccoonError(
            f"cannot use {error.filename or folder}: {error.strerror}; run it as root, or set RACCOON_HOME",
            Fault.STORAGE,
        ) from None
    processes.set_name("rc-node")
    os.chdir("/")
    log.info("Raccoon %s runs jobs from %s", __version__, node_socket.spool(str(instance.home), local=port is None))
    reactor.run()


def _prepare(folder: str) -> None:
    # Users have to reach the socket and their jobs' files.
    os.umask(0o022)
    os.makedirs(folder, exist_ok=True)
    # Held until the process ends.
    lock = os.open(f"{folder}/{node_socket.LOCK}", os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        raise RaccoonError(f"a node daemon is already running in {folder}", Fault.WRONG_STATE) from None


def _listen(path: str, mode: int, factory: "Factory[Any]") -> None:
    # Twisted uses the address again at shutdown, so it has to stay good until then.
    held = contextlib.ExitStack()
    address = held.enter_context(sockets.short_address(path))
    reactor.addSystemEventTrigger("after", "shutdown", held.close)
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)
    reactor.listenUNIX(address, factory, backlog=socket.SOMAXCONN, mode=mode)
