"""An answer to a request, which any number of requests may share."""

from http import HTTPStatus
from typing import NamedTuple


class Reply(NamedTuple):
    status: HTTPStatus
    content_type: str
    body: bytes
    gzipped: bytes = b""


def plain(status: HTTPStatus, message: str) -> Reply:
    return Reply(status, "text/plain; charset=utf-8", f"{message}\n".encode())
