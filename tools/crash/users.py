"""Users who submit and cancel jobs with the real commands, on the master. Each `User` belongs to one thread."""

import dataclasses
import random
import shlex
import shutil
import subprocess
import threading
import time
from pathlib import Path

from raccoon.client import Client
from tools import cluster as namespaces
from tools.crash.evidence import Form, Run, Submission

PATIENCE_SECONDS = 120
_MOST_UNFINISHED = 24
_SECONDS_PER_JOB = 1
_TIME_LIMIT_MINUTES = 30
# In quarters of a second. The longest outlast a long partition.
_TICKS = (0, 0, 0, 1, 1, 2, 4, 4, 8, 12, 20, 40)
_ENDLESS_TICKS = 1_000_000


@dataclasses.dataclass
class Shape:
    """What a job asks for and does that the checker need not know."""

    nodes: int = 1
    ticks: int = 0
    stray: str = "none"


class Workplace:
    """The shared directory in which jobs run, and what they have written there."""

    def __init__(self, path: Path) -> None:
        self.path, self.program = path, path / "job.sh"
        for directory in (path, path / "runs", path / "output", path / "scripts"):
            directory.mkdir()
            directory.chmod(0o1777)
        shutil.copyfile(Path(__file__).with_name("job.sh"), self.program)
        self.program.chmod(0o644)

    def runs(self) -> dict[str, list[Run]]:
        return {path.name: _parse_runs(path.read_text()) for path in self.path.glob("runs/*")}

    def output(self, suffix: str) -> dict[str, str]:
        return {path.stem: path.read_text(errors="replace") for path in self.path.glob(f"output/*.{suffix}")}


def _parse_runs(notes: str) -> list[Run]:
    runs: dict[str, Run] = {}
    for line in notes.splitlines():
        run_id, moment, host, event, *words = line.split(" ")
        if event == "begin":
            runs[run_id] = Run(run_id, words[0], host, words[1:], float(moment), float(moment))
        run = runs[run_id]
        run.last_seen_at = max(run.last_seen_at, float(moment))
        if event == "step":
            run.step_hosts.append(host)
        elif event == "quit":
            run.step_status = int(words[0])
        elif event == "end":
            run.has_ended = True
    return sorted(runs.values(), key=lambda run: run.began_at)


class User:
    def __init__(self, name: str, master: namespaces.Host, workplace: Workplace, seed: int) -> None:
        self._name, self._master, self._workplace = name, master, workplace
        self._chance = random.Random(f"{seed} {name}")
        self._cancels: list[tuple[float, Submission]] = []  # with when each is due
        self.submissions: list[Submission] = []
        self.mishaps: list[str] = []

    def work(self, stopping: threading.Event) -> None:
        """Submit and cancel until told to stop, and then send the cancels that are still due."""
        with Client(self._master.disk, retry_seconds=PATIENCE_SECONDS) as client:
            due_at = time.monotonic()
            while not stopping.wait(max(0, due_at - time.monotonic())):
                # A little of the time spent waiting for the master is made up for.
                due_at = max(due_at, time.monotonic() - 4) + self._chance.uniform(0, 2 * _SECONDS_PER_JOB)
                self._cancel_due(client, time.monotonic())
                if len(client.jobs()) < _MOST_UNFINISHED:
                    self._submit_any()
            self._cancel_due(client, float("inf"))

    def submit_to_every_node(self, count: int) -> None:
        self._submit(self._new(Form.BARE, has_steps=True), Shape(nodes=count))

    def _new(self, form: Form, **fields: int) -> Submission:
        self.submissions.append(Submission(f"{self._name}-{len(self.submissions)}", self._name, form, **fields))
        return self.submissions[-1]

    def _submit_any(self) -> None:
        chance = self._chance
        form = chance.choices(list(Form), weights=(4, 4, 3, 1))[0]
        shape = Shape(ticks=chance.choice(_TICKS), stray=chance.choice(["none"] * 6 + ["meek", "stubborn"]))
        if form is not Form.BPSH:
            shape.nodes = chance.choice([1, 1, 1, 1, 1, 2, 2, 3])
        submission = self._new(
            form,
            exit_code=chance.choice([0, 0, 0, 1, 42, 255]),
            has_steps=form is not Form.BPSH and chance.random() < (0.7 if shape.nodes > 1 else 0.1),
            lines=chance.choice([0, 3, 3, 3, 3, 3, 3, 20_000]),
            rerun=chance.random() < 0.25,
        )
        will_cancel = chance.random() < 0.12
        # Only its cancel ends such a job, so a cancel that is lost shows.
        if will_cancel and chance.random() < 0.5:
            shape.ticks = _ENDLESS_TICKS
        self._submit(submission, shape)
        if will_cancel:
            self._cancels.append((time.monotonic() + chance.uniform(0, 3), submission))

    def _submit(self, submission: Submission, shape: Shape) -> None:
        answer = self._command("cmsubmit", *self._arguments(submission, shape))
        if answer is not None and answer.returncode:
            self.mishaps.append(f"submission {submission.key} was refused: {answer.stderr.strip()}")
        elif answer is not None:
            submission.job_id = answer.stdout.strip()

    def _arguments(self, submission: Submission, shape: Shape) -> list[str]:
        key, steps = submission.key, "yes" if submission.has_steps else "no"
        words = (key, shape.ticks, steps, shape.stray, submission.lines, submission.exit_code)
        program = ["bash", str(self._workplace.program), "main", *map(str, words)]
        files = ["-o", f"output/{key}.out", "-e", f"output/{key}.err"]
        flags = ["-m", "ae", *(["--rerun"] if submission.rerun else [])]
        if submission.form is Form.SCRIPT:
            script = self._workplace.path / "scripts" / f"{key}.sh"
            directives = f"-J {key} -N {shape.nodes} -t {_TIME_LIMIT_MINUTES} {shlex.join(files)} --no-requeue"
            script.write_text(f"#!/bin/bash\n#SBATCH {directives}\n{shlex.join(program)}\nexit $?\n")
            script.chmod(0o644)
            return [*flags, str(script)]
        flags += ["-N", key, "-l", f"nodes={shape.nodes}", "-t", str(_TIME_LIMIT_MINUTES), *files]
        before = {Form.ON_NODE: ["--on-node"], Form.BARE: [], Form.BPSH: ["bpsh", "-n"]}[submission.form]
        return [*flags, *before, *program]

    def _cancel_due(self, client: Client, now: float) -> None:
        due = [submission for moment, submission in self._cancels if moment <= now]
        self._cancels = [(moment, submission) for moment, submission in self._cancels if moment > now]
        for submission in due:
            submission.cancelled = True
            # By name, since a job can exist without having been acknowledged.
            while ids := [job["id"] for job in client.jobs(user=self._name) if job["name"] == submission.key]:
                answer = self._command("cmcancel", *ids)
                if answer is None:
                    continue
                if answer.returncode and any(job["id"] in ids for job in client.jobs()):
                    self.mishaps.append(f"the cancel of job {ids[0]} was refused: {answer.stderr.strip()}")
                break

    def _command(self, *words: str) -> subprocess.CompletedProcess[str] | None:
        """Run a command on the master. Returns None if it failed because the master lost its power."""
        master = self._master
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not master.is_on:
            if time.monotonic() > deadline:
                raise TimeoutError("the master stays off")
            time.sleep(0.05)
        first_process = master.pid
        answer = subprocess.run(
            [*master.prefix(self._name, self._workplace.path), *words],
            env={"PATH": namespaces.PATH, "LANG": "C.UTF-8"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        was_interrupted = not master.is_on or master.pid != first_process
        return None if answer.returncode and was_interrupted else answer
