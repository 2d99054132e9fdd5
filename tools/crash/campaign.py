"""Clients submit and cancel while the daemon, the launcher and shepherds are killed with signal 9 at random moments."""

import contextlib
import email
import os
import random
import re
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from raccoon.client import Client, Fault, RaccoonError
from tools.crash.check import Evidence, Submission

_BIN = Path(sys.executable).parent
_CLIENTS = 3
_MOST_UNFINISHED = 24
_PATIENCE_SECONDS = 120
_MARK = "CRASH_CAMPAIGN_JOB"
_NAMES = {"launcher": ("rc-launcher",), "shepherd": ("rc-shepherd", "rc-idle")}
_JOB = """
echo $RACCOON_JOB_ID >> starts/$1
[ $4 = stray ] && (setsid sleep 3600 &)
[ $4 = step ] && bpsh sleep $2 || sleep $2
: > finishes/$1
exit $3
"""


class Campaign:
    def __init__(self, folder: Path, seed: int) -> None:
        self._folder, self._home, self._seed = folder, folder / "home", seed
        self._submissions: list[Submission] = []
        self._stopping = threading.Event()
        self._environment = {"PATH": f"{_BIN}:{os.defpath}", "RACCOON_HOME": str(self._home)}
        self.kills: Counter[str] = Counter()
        for name in ("home", "starts", "finishes", "mails"):
            (folder / name).mkdir()
        sendmail = folder / "sendmail"
        sendmail.write_text(f'#!/bin/sh\ncat > "$(mktemp -p {folder}/mails)"\n')
        sendmail.chmod(0o755)
        (self._home / "raccoon.yaml").write_text(
            f"nodes: [{{names: 'n[0-1]', transport: local, cpus: 4}}]\nkill_grace: 1s\nmail: {{sendmail: {sendmail}}}\n"
        )

    def run(self, kills: int, on_kill: Callable[[], object] = lambda: None) -> Evidence:
        self._start_daemon()
        try:
            with ThreadPoolExecutor(_CLIENTS) as pool:
                clients = [pool.submit(self._use, number) for number in range(_CLIENTS)]
                try:
                    chance = random.Random(self._seed)
                    while self.kills.total() < kills and not any(client.done() for client in clients):
                        if self._kill_one(chance):
                            on_kill()
                finally:
                    self._stopping.set()
                for client in clients:
                    client.result()
            return self._gather()
        finally:
            self._daemon.kill()
            self._daemon.wait()
            for process in self._processes():
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()

    def _start_daemon(self) -> None:
        with (self._folder / "daemon.log").open("ab") as log:
            self._daemon = subprocess.Popen([_BIN / "raccoon", "serve"], env=self._environment, stderr=log)

    def _client(self) -> Client:
        return Client(self._home, retry_seconds=_PATIENCE_SECONDS)

    def _await_daemon(self) -> None:
        _wait_until((self._home / "up").exists)
        with self._client() as client:
            client.status()

    def _use(self, number: int) -> None:
        chance = random.Random(f"{self._seed} {number}")
        own: list[Submission] = []
        self._await_daemon()
        with self._client() as client:
            while not self._stopping.wait(chance.uniform(0, 0.1)):
                if own and chance.random() < 0.1:
                    _cancel(client, chance.choice(own[-8:]))
                elif len(client.jobs()) < _MOST_UNFINISHED:
                    own.append(Submission(f"c{number}-{len(own)}", chance.choice([0, 0, 1, 42, 255])))
                    self._submissions.append(own[-1])
                    self._submit(client, own[-1], chance)

    def _submit(self, client: Client, submission: Submission, chance: random.Random) -> None:
        seconds, kind = chance.choice([0, 0, 0.05, 0.3, 1]), chance.choice(["plain"] * 5 + ["stray", "stray", "step"])
        submission.job_id = client.submit(
            ["sh", "-c", _JOB, "job", submission.key, str(seconds), str(submission.exit_code), kind],
            environment=self._environment | {_MARK: submission.key},
            name=submission.key,
            processors=chance.choice([1, 1, 1, 2, 5]),
            wall_seconds=3600,
            workdir=self._folder,
            stdout=os.devnull,
            join="oe",
        )

    def _kill_one(self, chance: random.Random) -> bool:
        # Mostly a daemon at work is hit, and sometimes one that is still recovering.
        if chance.random() < 0.85:
            self._await_daemon()
        time.sleep(chance.uniform(0, 0.4))
        victim = chance.choice(["daemon", "launcher", "shepherd"])
        if victim == "daemon":
            self._daemon.kill()
            self._daemon.wait()
            self._start_daemon()
        else:
            try:
                chance.choice([process for process in self._processes() if process.name() in _NAMES[victim]]).kill()
            except (IndexError, psutil.NoSuchProcess):
                return False
        self.kills[victim] += 1
        return True

    def _processes(self, variable: str = "RACCOON_HOME") -> list[psutil.Process]:
        """Only this campaign's own."""
        return [
            process
            for process in psutil.process_iter(["environ"], ad_value=None)
            if (environment := process.info["environ"] or {}).get("RACCOON_HOME") == str(self._home)
            and variable in environment
        ]

    def _gather(self) -> Evidence:
        spool = self._home / "spool"
        with self._client() as client:
            _wait_until(lambda: not client.jobs())
            jobs = client.jobs(since=0)
            # Mail goes in order, so once this job's is in, so are all the others.
            last = client.submit(["true"], processors=1, wall_seconds=60, workdir=self._folder, name="last")
            _wait_until(lambda: last in self._mails() and len(os.listdir(spool)) == 1)
            cpus_used = sum(node["cpus_used"] for node in client.nodes())
        return Evidence(
            submissions=self._submissions,
            jobs=jobs,
            starts={path.name: runs for path in self._folder.glob("starts/*") if (runs := path.read_text().split())},
            finishes=set(os.listdir(self._folder / "finishes")),
            mails=self._mails(),
            shepherds_killed=self.kills["shepherd"],
            cpus_used=cpus_used,
            processes_left=[str(process) for process in self._processes(_MARK)],
            spool_left=[path.name for path in spool.iterdir() if path.is_dir()],
        )

    def _mails(self) -> list[str]:
        subjects = (email.message_from_bytes(path.read_bytes())["Subject"] for path in self._folder.glob("mails/*"))
        return [match[1] for subject in subjects if (match := re.search(r"[Jj]ob (\d+)", subject or ""))]


def _cancel(client: Client, submission: Submission) -> None:
    assert submission.job_id is not None
    submission.cancelled = True
    try:
        client.cancel(submission.job_id)
    except RaccoonError as error:
        if error.code not in (Fault.WRONG_STATE, Fault.NOT_FOUND):
            raise


def _wait_until(condition: Callable[[], object]) -> None:
    """Giving up is left for the checker to report."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.1)
