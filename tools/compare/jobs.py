"""Submitting, starting, draining and listing jobs, beside Slurm."""

import random
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from tools.compare import systems
from tools.compare.measuring import Row, medians, milliseconds, wait_until
from tools.compare.systems import Raccoon, Slurm

_ARRAY_TASKS = 2000
_QUEUED = 10_000
_BURST = 1000


def rows(folder: Path) -> Iterator[Row]:
    with (
        systems.raccoon(folder / "raccoon", systems.local_nodes(1, systems.SLOTS)) as ours,
        systems.slurm(folder / "slurm") as theirs,
    ):
        yield _start(ours, theirs)
        yield _drain(ours, theirs)
        # From here on each system is full, so that what is submitted stays queued.
        ours.submit("sleep", "3600", processors=systems.SLOTS, wall_seconds=7200)
        theirs.run(*theirs.SUBMIT, f"-n{systems.SLOTS}", "-t120", "--wrap", "exec sleep 3600")
        try:
            yield from _submit(ours, theirs)
            yield from _list(ours, theirs)
        finally:
            theirs.run("scancel", "--partition=batch", "--state=pending")
            theirs.run("scancel", "--partition=batch")
            wait_until(theirs.is_empty)


def _start(ours: Raccoon, theirs: Slurm) -> Row:
    chance = random.Random(1)

    def delay(system: Raccoon | Slurm) -> float:
        # At a random moment, since Slurm works in rounds of a second.
        time.sleep(chance.uniform(1.1, 2.1))
        return system.start_delay(*system.SUBMIT)

    our, their = medians(31, lambda: delay(ours), lambda: delay(theirs))
    return Row("Submit command to the job's first instruction, idle", "ms", our, "Slurm", their, at_most=0.25)


def _drain(ours: Raccoon, theirs: Slurm) -> Row:
    def drain_theirs() -> None:
        theirs.run(*theirs.SUBMIT, f"--array=1-{_ARRAY_TASKS}", "--wrap", "exec /bin/true")
        wait_until(theirs.is_empty, pause=0.5)
        assert set(theirs.run("squeue", "--noheader", "--states=all", "--format=%T").split()) == {"COMPLETED"}

    drain_ours = ours.timed(*ours.SUBMIT, "--wait", "--array", f"1-{_ARRAY_TASKS}", "/bin/true")
    rates = [1000 * _ARRAY_TASKS / spent for spent in medians(3, drain_ours, lambda: milliseconds(drain_theirs))]
    work = f"Drain an array of {_ARRAY_TASKS:,} `/bin/true` on {systems.SLOTS} slots"
    return Row(work, "jobs/s", rates[0], "Slurm", rates[1], at_least=4)


def _submit(ours: Raccoon, theirs: Slurm) -> Iterator[Row]:
    sbatch = (*theirs.SUBMIT, "--wrap", "true")
    floor = ours.timed(sys.executable, "-c", "import argparse, xmlrpc.client")
    command, python, their = medians(41, ours.timed(*ours.SUBMIT, "/bin/true"), floor, theirs.timed(*sbatch))
    yield Row("One `cmsubmit`", "ms", command, "importing `argparse` and `xmlrpc.client`", python, at_most=1.4)
    yield Row("One `cmsubmit`", "ms", command, "`sbatch`", their)
    bursts = medians(
        (_QUEUED - 1) // _BURST + 1,
        lambda: milliseconds(lambda: [ours.submit("/bin/true") for _ in range(_BURST)]),
        lambda: milliseconds(lambda: [theirs.run(*sbatch) for _ in range(_BURST)]),
    )
    our_rate, their_rate = (1000 * _BURST / spent for spent in bursts)
    yield Row("Submissions from one `raccoon.client`", "/s", our_rate, "sequential `sbatch`", their_rate, at_least=2)


def _list(ours: Raccoon, theirs: Slurm) -> Iterator[Row]:
    assert min(ours.run("cmstat").count("\n"), theirs.run("squeue").count("\n")) > _QUEUED
    for form, flags, target in (("text", (), 2.5), ("JSON", ("--json",), 0.25)):
        our, their = medians(7, ours.timed("cmstat", *flags), theirs.timed("squeue", *flags))
        yield Row(f"List {_QUEUED:,} queued jobs as {form}", "ms", our, "`squeue`", their, at_most=target)
