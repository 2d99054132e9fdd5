"""The far end of bpsh: joins the job on this node, runs one program as the user, and relays for it.

It is a subreaper, and stays until its last descendant has gone, so that the job's shepherd can find them all. A real
node's is started by sshd, as `python -m raccoon.remote.step HOME`. A local node's is a fork of bpsh.
"""

import contextlib
import json
import os
import queue
import resource
import select
import signal
import sys
import termios
import threading
import time
from collections.abc import Iterator
from typing import NoReturn

from raccoon.model.errors import RaccoonError
from raccoon.model.program import SCRATCH_VARIABLE, TAG_VARIABLE
from raccoon.protocol import frames, node_socket, ssh
from raccoon.protocol.frames import Kind, Launch
from raccoon.protocol.node_socket import Message
from raccoon.protocol.records import from_json
from raccoon.remote import program
from raccoon.system import processes

# How long a restart of the node daemon may take.
_RETRY_SECONDS = 60
# Outside a job, nothing is lost by giving up.
_BRIEF_RETRY_SECONDS = 0.5
_PAUSE_SECONDS = 0.05
# How long after the program's exit its background processes are still heard.
_LAST_OUTPUT_SECONDS = 0.5


class Step:
    def __init__(self, home: str, local: bool, source: int, sink: int, session: int | None = None) -> None:
        """Closing `session` ends the SSH session."""
        self._folder, self._local = node_socket.folder(home, local), local
        self._source, self._sink = source, sink
        self._held = {source, sink} if session is None else {source, sink, session}
        self._sender = frames.Sender(sink)
        self._frames = self._receive()
        self._input: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._status: int | None = None
        self._exited, self._exiting = os.pipe()

    def _receive(self) -> Iterator[tuple[int, bytes]]:
        decoder = frames.Decoder()
        while data := frames.read_chunk(self._source):
            yield from decoder.feed(data)

    def run(self) -> NoReturn:
        # Signals are for the program. The step ends when there is nothing left to look after.
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        try:
            processes.become_subreaper()
            processes.set_name("rc-step")
            frames.write_all(self._sink, ssh.GREETING)
            for _, body in self._frames:
                self._serve(from_json(Launch, json.loads(body)))
                break
        except RaccoonError as error:
            self._sender.send_value(Kind.REFUSED, str(error))
        except OSError as error:
            self._sender.send_value(Kind.REFUSED, f"cannot start a process: {error.strerror}")
        finally:
            os._exit(0)

    def _serve(self, launch: Launch) -> None:
        job = self._join(launch) if launch.node else {}
        self._program = program.start(self._in_job(launch, job), job.get("cores", ()))
        self._sender.send(Kind.STARTED)
        reaper, listener, feeder = (
            threading.Thread(target=task, daemon=True) for task in (self._reap, self._listen, self._feed)
        )
        for thread in (reaper, listener, feeder):
            thread.start()
        still_open = self._relay_output()
        self._sender.send_value(Kind.EXIT, self._status)
        for descriptor in still_open:
            # Or else a background process would die of a broken pipe, or block on a full one.
            threading.Thread(target=_discard, args=[descriptor], daemon=True).start()
        listener.join()
        for descriptor in self._held:
            os.close(descriptor)
        reaper.join()
        if job.get("socket"):
            peak_bytes = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024
            with contextlib.suppress(OSError):
                node_socket.ask_at(job["socket"], {"op": "leave", "peak_bytes": peak_bytes})

    def _join(self, launch: Launch) -> Message:
        """Ask the node daemon which job this step belongs to, and then that job's shepherd to take it in."""
        hang_up = select.poll()
        hang_up.register(self._source, select.POLLRDHUP)
        heard_at = time.monotonic()
        while True:
            try:
                answer = node_socket.ask(self._folder, {"op": "enter", "lease": launch.lease, "node": launch.node})
                if answer.get("socket"):
                    answer |= node_socket.ask_at(answer["socket"], {"op": "join", "in_job": bool(launch.lease)})
            except OSError as error:
                if time.monotonic() - heard_at > (
                    _RETRY_SECONDS if launch.lease or self._local else _BRIEF_RETRY_SECONDS
                ):
                    cause = error.strerror or "timed out"
                    raise RaccoonError(f"its node daemon does not answer in {self._folder}: {cause}") from None
            else:
                heard_at = time.monotonic()
                if "error" in answer:
                    raise RaccoonError(answer["error"])
                if "wait" not in answer:
                    return answer
            if hang_up.poll(_PAUSE_SECONDS * 1000):
                raise RaccoonError("bpsh has gone")

    def _in_job(self, launch: Launch, job: Message) -> Launch:
        """Give the program the variables and limits of the job that it has joined."""
        variables = {TAG_VARIABLE: job["lease"]} if "lease" in job else {}
        if scratch := job.get("scratch"):
            variables[SCRATCH_VARIABLE] = scratch
        if scratch and self._local and launch.private_temporary_files:
            os.makedirs(own := f"{scratch}/{launch.node}", exist_ok=True)
            variables |= {"OMPI_MCA_orte_tmpdir_base": own, "OMPI_MCA_btl_vader_backing_directory": own}
        environment, limits = launch.program.environment | variables, launch.program.limits | job.get("limits", {})
        return launch._replace(program=launch.program._replace(environment=environment, limits=limits))

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while True:
                pid, status = os.wait()
                if pid == self._program.pid and self._status is None:
                    self._status = os.waitstatus_to_exitcode(status)
                    os.close(self._exiting)

    def _listen(self) -> None:
        for kind, body in self._frames:
            if kind == Kind.STDIN:
                self._input.put(body)
            elif kind == Kind.SIGNAL:
                self._signal(json.loads(body))
            elif kind == Kind.RESIZE:
                with contextlib.suppress(termios.error):
                    termios.tcsetwinsize(self._program.stdin, json.loads(body))
        # bpsh has been killed or cut off, and that carries over like any signal.
        if self._status is None:
            while left := [process for process in processes.descendants([os.getpid()]) if process.state != "Z"]:
                processes.send(left, signal.SIGKILL)
                time.sleep(_PAUSE_SECONDS / 5)

    def _signal(self, number: int) -> None:
        if number == signal.SIGTERM:
            # A job is ended by this signal, and each of its processes gets its warning.
            processes.send(processes.descendants([os.getpid()]), number)
        elif self._status is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._program.pid, number)

    def _feed(self) -> None:
        # Once the program has closed its input, nothing more is taken, and so bpsh soon stops reading its own.
        try:
            while data := self._input.get():
                frames.write_all(self._program.stdin, data)
                self._sender.send(Kind.TAKEN)
        except OSError:
            self._sender.send(Kind.TAKEN, b"no more")
        else:
            os.close(self._program.stdin)

    def _relay_output(self) -> list[int]:
        """Until the program has exited and been heard out. Returns the pipes that others still hold."""
        outputs, deadline = dict(self._program.outputs), None
        while outputs or deadline is None:
            left = None if deadline is None else max(0, deadline - time.monotonic())
            for descriptor in select.select([*outputs, *([self._exited] * (deadline is None))], [], [], left)[0]:
                if descriptor == self._exited:
                    deadline = time.monotonic() + _LAST_OUTPUT_SECONDS
                # Enough to empty the largest pipe, since the last round reads each only once.
                elif data := frames.read_chunk(
                    descriptor, 16 * frames.CHUNK_BYTES if left == 0 else frames.CHUNK_BYTES
                ):
                    self._sender.send(outputs[descriptor], data)
                else:
                    del outputs[descriptor]
            if left == 0:
                break
        return list(outputs)


def _discard(descriptor: int) -> None:
    while frames.read_chunk(descriptor):
        pass


def _under_sshd(home: str) -> NoReturn:
    """sshd keeps a session for as long as its child lives, and the step may have to stay longer. So it is a fork."""
    ended, session = os.pipe()
    source, sink, nothing = os.dup(0), os.dup(1), os.open(os.devnull, os.O_RDWR)
    for standard in range(3):
        os.dup2(nothing, standard)
    if os.fork():
        os.dup2(ended, 0)
        os.execv("/bin/cat", ["cat"])
    os.chdir("/")
    Step(home, False, source, sink, session).run()


if __name__ == "__main__":
    _under_sshd(sys.argv[1])
