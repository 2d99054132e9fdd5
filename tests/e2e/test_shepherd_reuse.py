"""A shepherd that takes one short job after another passes nothing on between them."""

import contextlib
import shlex
import sys

import psutil
import pytest

from tests.harness import process_state, until

SETTINGS = "nodes: [{names: n0, transport: local, cpus: 1}]\nkill_grace: 1s\n"
TASKS = 20


def lines_by_task(site, script):
    site.shell(f"({script}) > task.$RACCOON_ARRAY_INDEX", "--array", f"1-{TASKS}", "--wait")
    return [(site.work / f"task.{index}").read_text().splitlines() for index in range(1, TASKS + 1)]


def test_short_jobs_share_shepherds_and_all_start_alike(standing):
    script = "echo $PPID; ls /proc/$$/fd; grep -E '^Sig(Ign|Blk)' /proc/self/status; ls /proc/$PPID/fd | wc -l"
    shepherds, *starts, descriptors = zip(*lines_by_task(standing, script), strict=True)
    assert len(set(shepherds)) < TASKS
    assert all(len(set(column)) == 1 for column in starts)
    # Its connection to the daemon and its error pipe come and go.
    assert max(map(int, descriptors)) - min(map(int, descriptors)) <= 3
    until(lambda: all(process_state(int(pid)) is None for pid in shepherds), "idle shepherds to leave")


def in_turn(site, *scripts):
    """Jobs that one shepherd would take one after the other, each with its shepherd's pid in its output."""
    ids = [site.shell(f"echo $PPID; {script}", "--hold") for script in scripts]
    site.run("cmalter", "--release", *ids)
    return [site.ended(job_id) | {"lines": site.output(job_id).splitlines()} for job_id in ids]


def test_a_job_is_not_charged_for_the_one_before(standing):
    burn = "import time; ballast = b'x' * 200_000_000\nwhile time.process_time() < 0.5: pass"

    def with_one_shepherd():
        heavy, *light = in_turn(standing, shlex.join([sys.executable, "-c", burn]), "", "", "")
        return next(((heavy["used"], job["used"]) for job in light if job["lines"] == heavy["lines"]), None)

    first, second = until(with_one_shepherd, "two jobs to share a shepherd")
    assert second["cpu_seconds"] < 0.5 <= first["cpu_seconds"]
    assert second["peak_memory_bytes"] < 200_000_000 <= first["peak_memory_bytes"]


@pytest.mark.parametrize("change", ["renice -n 19 -p $PPID", "prlimit --nofile=50 --pid $PPID"])
def test_a_shepherd_that_was_changed_takes_no_other_job(standing, change):
    changed, *later = in_turn(standing, change, "", "", "")
    assert changed["lines"][0] not in [job["lines"][0] for job in later]


def test_a_request_that_dies_with_an_idle_shepherd_is_made_once_by_another(standing):
    def stopped_while_idle():
        standing.shell("echo $PPID > shepherd", "--wait")
        with contextlib.suppress(psutil.NoSuchProcess):
            shepherd = psutil.Process(int(standing.line("shepherd")))
            shepherd.suspend()
            until(lambda: process_state(shepherd.pid) in ("stopped", None))
            if shepherd.name() == "rc-idle":
                return shepherd
            shepherd.resume()
        return None

    shepherd = until(stopped_while_idle, "an idle shepherd")
    job_id = standing.shell("echo once >> runs")
    until(lambda: (standing.home / "spool" / f"{job_id}.1" / "control").exists() or (standing.work / "runs").exists())
    shepherd.kill()
    assert standing.ended(job_id)["state"] == "completed"
    assert standing.line("runs") == "once"
