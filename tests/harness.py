"""An instance in a temporary folder, driven through the real commands."""

import contextlib
import json
import os
import pathlib
import signal
import subprocess
import sys
import time

import psutil
import pytest

from raccoon.client import Client

BIN = pathlib.Path(sys.executable).parent
ROOT = pathlib.Path(__file__).parent.parent
DEADLINE_SECONDS = 60
FINAL = {"completed", "failed", "cancelled", "timeout", "lost"}


def until(condition, what="the condition", seconds=DEADLINE_SECONDS):
    """Return the condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.03)
    return value


def need(present, what):
    """Skip a test that needs something outside Python. CI installs all of those, so there it fails."""
    if not present:
        (pytest.fail if os.environ.get("RACCOON_TEST_REQUIRE_ALL") else pytest.skip)(f"needs {what}")


def shared_data(relative):
    """Reference data that belongs to other people, and is never part of the project."""
    path = ROOT.parent / "shared" / "data" / relative
    if not path.exists():
        pytest.skip(f"needs ../shared/data/{relative}")
    return path


def files_under(folder):
    """List the files below a folder. Unlike a glob, it does not fail when a job's folder goes meanwhile."""
    return [pathlib.Path(parent, name) for parent, _, names in os.walk(folder) for name in names]


def process_state(pid):
    """psutil's word for it, or None once it is gone. Process 1 may reap late, so a zombie counts as gone."""
    try:
        state = psutil.Process(pid).status()
    except psutil.NoSuchProcess:
        return None
    return None if state == psutil.STATUS_ZOMBIE else state


class Site:
    """`prefix` goes before every command, to run it in a namespace. `{cwd}` in it is the command's folder."""

    def __init__(self, folder, prefix=()):
        self.home, self.work = folder / "home", folder / "work"
        self.home.mkdir()
        self.work.mkdir()
        self.prefix = list(prefix)
        self.env = {
            "RACCOON_SENDMAIL_PATH": "",  # so that no test sends real mail
            "PATH": f"{BIN}:/usr/local/bin:/usr/bin:/bin",
            "HOME": str(folder),
            "LANG": "C.UTF-8",
            "RACCOON_HOME": str(self.home),
        }
        self.client = Client(self.home)

    def configure(self, settings):
        (self.home / "raccoon.yaml").write_text(settings)

    def up(self, *flags, settings=None):
        if settings is not None:
            self.configure(settings)
        self.run("raccoon", "up", *flags)
        return self

    def reload(self, settings):
        self.configure(settings)
        self.run("raccoon", "reload")
        return self

    @contextlib.contextmanager
    def lent(self, work):
        """Lend a running instance to one test, which gets its own working directory and leaves no jobs."""
        self.work = work
        yield self
        self.cancel_everything()

    def popen(self, *words, env=None, **options):
        defaults = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "cwd": self.work}
        prefix = [word.format(cwd=options.get("cwd", self.work)) for word in self.prefix]
        argv = [*prefix, *(word if isinstance(word, bytes) else str(word) for word in words)]
        text = {"encoding": "utf-8", "errors": "surrogateescape"}
        return subprocess.Popen(argv, env=self.env | (env or {}), **defaults | text | options)

    def run(self, *words, status=0, input=None, **options):
        """Run a command and check its exit status, unless `status` is None."""
        if input is not None:
            options["stdin"] = subprocess.PIPE
        with self.popen(*words, **options) as process:
            try:
                stdout, stderr = process.communicate(input, timeout=2 * DEADLINE_SECONDS)
            finally:
                process.kill()
        assert "Traceback" not in (stderr or ""), stderr
        assert status in (None, process.returncode), f"{words} exited {process.returncode}\n{stdout}{stderr}"
        return subprocess.CompletedProcess(words, process.returncode, stdout, stderr)

    def json(self, *words, **options):
        return json.loads(self.run(*words, "--json", **options).stdout)

    def submit(self, *words, **options):
        """cmsubmit with exactly these words."""
        return self.run("cmsubmit", *words, **options).stdout.strip()

    def shell(self, script, *flags, processors=1, time="5", **options):
        """Submit a line of sh."""
        return self.submit("-p", processors, "-t", time, *flags, "sh", "-c", script, **options)

    def job(self, job_id):
        return self.client.job(job_id)

    def reaches(self, job_id, state):
        def arrived():
            job = self.job(job_id)
            assert job["state"] == state or job["state"] not in FINAL, f"job {job_id} ended early: {job}"
            return job if job["state"] == state else None

        return until(arrived, f"job {job_id} to be {state}")

    def ended(self, job_id):
        self.client.wait(job_id, DEADLINE_SECONDS)
        return self.job(job_id)

    def output(self, job_id):
        """What a job printed, once it has completed."""
        job = self.ended(job_id)
        assert job["state"] == "completed", job
        return pathlib.Path(job["stdout"]).read_bytes().decode("utf-8", "surrogateescape")

    def node(self, name):
        return next(node for node in self.client.nodes() if node["name"] == name)

    def becomes(self, name, state):
        return until(lambda: (node := self.node(name))["state"] == state and node, f"{name} to be {state}")

    def script(self, name, body):
        """A program in sh, kept in the working directory."""
        path = self.work / name
        path.write_text(f"#!/bin/sh\n{body}\n")
        path.chmod(0o755)
        return path

    def line(self, name):
        """The line that a job writes to a file in the working directory."""
        path = self.work / name
        return until(lambda: path.exists() and path.read_text().endswith("\n") and path.read_text(), name).strip()

    def cancel_everything(self):
        if live := [job["id"] for job in self.client.jobs()]:
            self.run("cmcancel", *live, status=None)
            self.client.wait(live, DEADLINE_SECONDS)

    def log(self):
        return "".join(path.read_text(errors="replace") for path in sorted(self.home.glob("logs/*.log")))

    def kill_daemon(self):
        pid = self.client.status()["pid"]
        os.kill(pid, signal.SIGKILL)
        until(lambda: process_state(pid) is None, "the daemon to die")

    def processes(self):
        """Everything that this instance started, jobs included."""
        found = []
        for process in psutil.process_iter(["name"]):
            try:
                if process.environ().get("RACCOON_HOME") == str(self.home):
                    found.append(process)
            except psutil.Error:
                continue
        return found

    def named(self, name):
        return [process for process in self.processes() if process.info["name"] == name]

    def close(self):
        self.client.close()
        while leftovers := self.processes():
            for process in leftovers:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
        assert "Traceback" not in self.log(), self.log()
