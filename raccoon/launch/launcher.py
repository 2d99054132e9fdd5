"""Asking the launcher process for shepherds, and replacing it when it has died."""

import contextlib
import socket
import subprocess
import sys
from pathlib import Path
from typing import BinaryIO

import raccoon.shepherd
from raccoon.launch.spool import Attempt
from raccoon.shepherd.records import Request
from raccoon.system import open_files

_PROGRAM = Path(raccoon.shepherd.__file__).with_name("__main__.py")
_SEND_SECONDS = 5


class Launcher:
    def __init__(self, log: Path) -> None:
        self._log = log
        self._process, self._channel = self._start()

    def _start(self) -> tuple[subprocess.Popen[bytes], socket.socket]:
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        ours.settimeout(_SEND_SECONDS)
        with theirs, self._log.open("ab") as log:
            process = subprocess.Popen(
                [sys.executable, "-I", "-S", "-X", "utf8", _PROGRAM, str(theirs.fileno()), str(open_files.AT_START)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd="/",
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        return process, ours

    def spawn(self, attempt: Attempt, lock: BinaryIO) -> socket.socket:
        """Returns a connection to the shepherd to be, which closes if none comes of it."""
        if self._process.poll() is not None:
            self._channel.close()
            self._process, self._channel = self._start()
        # Connected first, so that no job starts that a cancel could not reach.
        with attempt.listen() as control, contextlib.ExitStack() as on_error:
            connection = on_error.enter_context(attempt.connect())
            Request(attempt.folder, lock.fileno(), control.fileno()).send(self._channel)
            on_error.pop_all()
        return connection
