"""The near end of bpsh: one command on several nodes at once, with its streams, signals and status carried over.

The main thread takes output. One thread sends input and another signals, so that none waits behind another.
"""

import contextlib
import json
import os
import selectors
import signal
import threading
import time
from collections.abc import Callable, Sequence

from raccoon.model.allocation import Allocation, Place
from raccoon.protocol import frames, ssh
from raccoon.protocol.frames import Kind, Launch
from raccoon.protocol.records import to_json
from raccoon.remote import output, transport
from raccoon.system import open_files
from raccoon.system.processes import name_of

ABNORMAL = 255
_START_SECONDS = 1.0
# How long a login may take after the last that went through. Many at once are slow, but keep arriving.
LOGIN_SECONDS = 20
_START_UP_FILES = "look for a line in ~/.bashrc, or your shell's like, that runs `exec` or `exit`, or waits"
_ENDING = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM}
_FORWARDED = {
    *_ENDING,
    *(signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM, signal.SIGXCPU, signal.SIGURG, signal.SIGWINCH, signal.SIGTSTP),
}


class Remote:
    """One run of the command."""

    def __init__(self, place: Place, launch: Launch, allocation: Allocation, layout: output.Layout) -> None:
        self.place, self.launch = place, launch
        self.channel = transport.Channel(place, allocation)
        self.sender = frames.Sender(self.channel.socket.fileno())
        self.window = threading.Semaphore(0)
        self.takes_input = True
        self.has_started = threading.Event()
        self.abandoned_by: int | None = None
        self.status: int | None = None  # minus the signal, if one killed it
        self.fault = ""
        self.streams = {
            Kind.STDOUT.value: output.Stream(1, place.number, layout),
            Kind.STDERR.value: output.Stream(2, place.number, layout),
        }
        self.held: list[tuple[int, bytes]] = []  # output that waits for its turn
        self._decoder = frames.Decoder()
        # If a start-up file has put another shell in the step's place, this ends it. A step ignores it.
        self.sender.send_bytes(b"exit\n")

    @property
    def is_logging_in(self) -> bool:
        return not self._decoder.is_greeted and self.status is None

    def receive(self) -> None:
        data = frames.read_chunk(self.channel.socket.fileno(), 4 * frames.CHUNK_BYTES)
        if not data and self.abandoned_by is not None:
            self._finish(-self.abandoned_by)
        elif not data:
            # ssh gives its reason after closing its output.
            _, wait_status = os.waitpid(self.channel.pid, 0)
            was_sidetracked = self.is_logging_in and wait_status == 0 and not self.channel.is_local
            self._finish(
                ABNORMAL,
                f"the login shell ended without running it; {_START_UP_FILES}"
                if was_sidetracked
                else self.channel.complaint(),
            )
        was_logging_in = self.is_logging_in
        for kind, body in self._decoder.feed(data):
            self._take(kind, body)
        if was_logging_in and self._decoder.is_greeted:
            self.sender.send_bytes(ssh.GREETING)
            self.sender.send_value(Kind.LAUNCH, to_json(self.launch))
            self.window.release(frames.WINDOW_CHUNKS)

    def give_up(self) -> None:
        self.channel.abandon()
        self._finish(
            ABNORMAL, f"the login did not run it within {LOGIN_SECONDS} s; if the node is up, {_START_UP_FILES}"
        )

    def _take(self, kind: int, body: bytes) -> None:
        if kind in self.streams:
            self.held.append((kind, body))
        elif kind == Kind.STARTED:
            self.has_started.set()
        elif kind == Kind.TAKEN:
            self.takes_input &= not body
            self.window.release()
        elif kind == Kind.EXIT:
            self._finish(json.loads(body))
        elif kind == Kind.REFUSED:
            self._finish(1, json.loads(body))

    def _finish(self, status: int, fault: str = "") -> None:
        self.status, self.fault, self.takes_input = status, fault, False
        self.channel.is_shared &= not fault and self.abandoned_by is None
        self.window.release()

    def show(self) -> None:
        for kind, data in self.held:
            self.streams[kind].write(data)
        self.held.clear()
        if self.status is not None:
            for stream in self.streams.values():
                stream.close()


class Fanout:
    def __init__(self, allocation: Allocation, runs: Sequence[tuple[Place, Launch]], layout: output.Layout) -> None:
        self._in_job, self._layout = bool(allocation.lease), layout
        self._was_told_to_end = False
        # One that the caller ignores, as under nohup, stays ignored.
        self._signals = {number for number in _FORWARDED if signal.getsignal(number) != signal.SIG_IGN}
        # With TTIN blocked, reading the terminal from the background ends the input instead of stopping bpsh.
        signal.pthread_sigmask(signal.SIG_BLOCK, {*self._signals, signal.SIGTTIN})
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        open_files.raise_limit()  # each node takes two
        transport.close_inherited()
        self.remotes = [Remote(place, launch, allocation, layout) for place, launch in runs]
        self._logging_in = {remote for remote in self.remotes if not remote.channel.is_local}
        self._login_seconds = 0.0

    def run(self, reads_input: bool, on_end: Callable[[Remote], None], keeps_open: bool) -> None:
        threading.Thread(target=self._send_input, args=[reads_input], daemon=True).start()
        threading.Thread(target=self._forward_signals, daemon=True).start()
        selector = selectors.DefaultSelector()
        for remote in self.remotes:
            selector.register(remote.channel.socket, selectors.EVENT_READ, remote)
        turn = self._next_turn(-1, on_end) if self._layout.sequential else 0
        while selector.get_map():
            for remote in self._next_to_attend_to(selector):
                if remote.status is not None:
                    selector.unregister(remote.channel.socket)
                if not self._layout.sequential:
                    self._show(remote, on_end)
                elif turn < len(self.remotes) and remote is self.remotes[turn] and self._show(remote, on_end):
                    turn = self._next_turn(turn, on_end)
        # What starts after a job's processes were sent TERM would hold the job until KILL.
        if keeps_open and not self._was_told_to_end:
            transport.keep_open([remote.channel for remote in self.remotes], self._in_job)

    def _next_to_attend_to(self, selector: selectors.BaseSelector) -> list[Remote]:
        """Wait for output, and take it. Returns the runs that gave some, or whose login has taken too long."""
        began = time.monotonic()
        ready: list[Remote] = [key.data for key, _ in selector.select(1 if self._logging_in else None)]
        # At most a second a round, so that time spent suspended does not count.
        self._login_seconds += min(time.monotonic() - began, 1)
        for remote in ready:
            remote.receive()
            if remote in self._logging_in and not remote.is_logging_in:
                self._logging_in.remove(remote)
                self._login_seconds = 0
        if not self._logging_in or self._login_seconds < LOGIN_SECONDS:
            return ready
        late, self._logging_in = self._logging_in, set()
        for remote in late:
            remote.give_up()
        return [remote for remote in self.remotes if remote in late or remote in ready]

    def _show(self, remote: Remote, on_end: Callable[[Remote], None]) -> bool:
        remote.show()
        if remote.status is not None:
            on_end(remote)
        return remote.status is not None

    def _next_turn(self, last: int, on_end: Callable[[Remote], None]) -> int:
        for turn in range(last + 1, len(self.remotes)):
            if self._layout.dividers:
                frames.write_all(1, output.divider(self.remotes[turn].place.number))
            if not self._show(self.remotes[turn], on_end):
                return turn
        return len(self.remotes)

    def _send_input(self, reads_input: bool) -> None:
        while readers := [remote for remote in self.remotes if remote.takes_input]:
            data = frames.read_chunk(0) if reads_input else b""
            for remote in readers:
                if remote.takes_input and remote.window.acquire() and remote.takes_input:
                    remote.sender.send(Kind.STDIN, data)
            if not data:
                return

    def _forward_signals(self) -> None:
        while True:
            received = signal.sigwaitinfo(self._signals)
            self._was_told_to_end |= received.si_signo == signal.SIGTERM
            if received.si_signo == signal.SIGTSTP:
                self._send_signal(signal.SIGSTOP)
                # Sent to this very thread, so that it goes no further until bpsh is continued.
                signal.raise_signal(signal.SIGSTOP)
                self._send_signal(signal.SIGCONT)
            else:
                self._send_signal(received.si_signo, name_of(received.si_pid) == "rc-shepherd")

    def _send_signal(self, number: int, reached_local_nodes: bool = False) -> None:
        # A program may be running, and ready for the signal, a moment before word of its start arrives.
        deadline = time.monotonic() + _START_SECONDS
        for remote in self.remotes:
            if remote.status is not None:
                continue
            if number in _ENDING and not remote.has_started.wait(max(0, deadline - time.monotonic())):
                remote.abandoned_by = number
                remote.channel.abandon()
            elif number == signal.SIGWINCH and remote.launch.terminal is not None:
                with contextlib.suppress(OSError):
                    remote.sender.send_value(Kind.RESIZE, os.get_terminal_size(0)[::-1])
            elif not (reached_local_nodes and remote.channel.is_local):
                remote.sender.send_value(Kind.SIGNAL, number)
