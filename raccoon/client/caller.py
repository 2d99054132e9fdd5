"""What a job or a command on a node takes from the calling process. Internal."""

import os

from raccoon.model.errors import RaccoonError
from raccoon.model.text import from_bytes

Word = str | bytes | os.PathLike[str]


def exact(word: Word) -> str:
    """The word's bytes in the daemon's form of text, whatever this process's locale."""
    return from_bytes(os.fsencode(word))


def current_folder() -> str:
    try:
        real = os.getcwd()
    except FileNotFoundError:
        raise RaccoonError("the current folder has been removed; change to another") from None
    # The name that the user came by, which an automounter on another node knows too.
    logical = os.environ.get("PWD", "")
    return logical if os.path.abspath(logical) == logical and os.path.realpath(logical) == real else real


def own_environment() -> dict[str, str]:
    """The process's variables, less the one that Python adds when it finds itself in the C locale."""
    environment = dict(os.environ)
    if environment.get("LC_CTYPE") == "C.UTF-8":
        with open("/proc/self/environ", "rb") as file:
            given = dict(os.fsdecode(entry).partition("=")[::2] for entry in file.read().split(b"\0"))
        del environment["LC_CTYPE"]
        if "LC_CTYPE" in given:
            environment["LC_CTYPE"] = given["LC_CTYPE"]
    return environment


def current_umask() -> int:
    # os.umask can only be read by setting it, which another thread might see.
    with open("/proc/self/status", "rb") as file:
        return int(file.read().partition(b"Umask:")[2].split(maxsplit=1)[0], 8)
