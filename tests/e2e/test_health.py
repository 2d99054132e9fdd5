"""Threads that no job waits for. test_recovery.py hangs one that jobs do."""

import os
import sys

from tests.accounting import log_lines, types_by_job
from tests.harness import DEADLINE_SECONDS, until

# Nothing outside a process can end one of its threads alone.
SERVE_UNTIL_A_THREAD_DIES = """
import ctypes, signal, threading
from raccoon.cli.raccoon import serve

def end_thread(*_):
    [ident] = [thread.ident for thread in threading.enumerate() if thread.name == "web"]
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(ident), ctypes.py_object(SystemExit))

signal.signal(signal.SIGUSR1, end_thread)
serve()
"""


def test_a_dead_thread_shows_in_the_status_and_takes_the_daemon_down(site):
    site.configure("supermon: {interval: 1s}")
    with site.popen(sys.executable, "-c", SERVE_UNTIL_A_THREAD_DIES) as daemon:
        try:
            until(site.home.joinpath("up").exists, "the daemon")
            site.run("kill", "-USR1", site.client.status()["pid"])
            until(lambda: site.client.status()["threads"]["web"] == "dead", "the death to show")
            log = daemon.communicate(timeout=DEADLINE_SECONDS)[1]
        finally:
            daemon.kill()
    assert daemon.returncode == os.EX_SOFTWARE
    assert "the web thread is dead" in log


def test_a_hung_log_disk_shows_in_the_status_while_jobs_go_on(site):
    # Opening a FIFO blocks as a hung disk does.
    os.mkfifo(obstacle := site.home / "accounting.json.new")
    site.up(settings="thread_timeout: 2s").shell("true", "--wait")
    until(lambda: "the accounting thread is hung" in site.log(), "the hang to be logged")
    assert site.json("raccoon", "status", status=1)["threads"]["accounting"] == "hung"
    site.shell("true", "--wait")

    obstacle.rename(site.work / "fifo").read_bytes()
    until(lambda: types_by_job(log_lines(site)) == {"1": "QSE", "2": "QSE"}, "the log to catch up")
    site.run("raccoon", "status")
