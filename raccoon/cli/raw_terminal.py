"""Letting every key through to a job's terminal."""

import contextlib
import termios
import tty
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def raw_terminal() -> Iterator[list[Any]]:
    """Yields the modes that standard input had, for the job's terminal to take."""
    modes = termios.tcgetattr(0)
    tty.setraw(0, termios.TCSADRAIN)
    try:
        yield modes
    finally:
        with contextlib.suppress(termios.error):
            termios.tcsetattr(0, termios.TCSADRAIN, modes)
