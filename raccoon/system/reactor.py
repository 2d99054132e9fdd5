"""Handing a connected Unix socket to the reactor. Called on the reactor."""

import socket
from typing import Any

from twisted.internet.protocol import Factory, Protocol


def adopt(reactor: Any, connection: socket.socket, protocol: Protocol) -> None:
    """The reactor takes a copy, and `connection` is closed. Raises OSError when descriptors have run out."""
    with connection:
        reactor.adoptStreamConnection(connection.fileno(), socket.AF_UNIX, Factory.forProtocol(lambda: protocol))
