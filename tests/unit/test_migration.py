"""A database of format 1 is brought to format 2."""

import contextlib
import sqlite3
from pathlib import Path

import pytest

from raccoon.model.job import MASTER_HOST
from raccoon.model.reason import Code, Reason
from raccoon.model.request import Payload
from raccoon.model.states import ACTIVE
from raccoon.store import database, jobs, submissions

FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "format-1" / "database.sql"


def migrated(tmp_path, change="SELECT 1", *values):
    with contextlib.closing(sqlite3.connect(tmp_path / "db")) as old, old:
        old.executescript(FORMAT_1.read_text())
        old.execute(change, values)
    return contextlib.closing(database.open_for_writing(tmp_path / "db"))


@pytest.mark.parametrize(
    ("text", "code", "by"),
    [
        ("", Code.NONE, ""),
        ("held by ann", Code.HELD, "ann"),
        ("held by root: by request, over its memory limit of 1G", Code.HELD, "root"),
        ("submitted held; `cmalter --release` lets it go", Code.HELD, ""),
        ("cancelled by ann at shutdown", Code.CANCELLED, "ann"),
        ("cancelled at shutdown", Code.CANCELLED, ""),
        ("cancelled through Maui", Code.CANCELLED, "Maui"),
        ("rejected by root: no", Code.REJECTED, "root"),
        ("made way for job 7", Code.PREEMPTED, ""),
        ("cannot run x: No such file or directory", Code.START_FAILED, ""),
        ("it exited with status 3", Code.EXIT_STATUS, ""),
        ("it was killed by signal 9 (Killed)", Code.SIGNAL, ""),
        ("on n1, it used 2G, over its memory limit of 1G", Code.MEMORY_LIMIT, ""),
        ("its node n1 went down: no answer", Code.NODE_DOWN, ""),
        ("n1 was restarted while the job ran", Code.NODE_RESTARTED, ""),
        ("something else", Code.OTHER, ""),
    ],
)
def test_an_old_sentence_gets_its_code(tmp_path, text, code, by):
    with migrated(tmp_path, "UPDATE jobs SET reason = ?, state = 'failed', outcome = NULL", text) as db:
        assert {job.reason for job in jobs.recent(db, 0)} == {Reason(code, text, by)}


def test_active_jobs_ran_on_the_master(tmp_path):
    with migrated(tmp_path) as db:
        found = {(job.state in ACTIVE, job.batch_host) for job in jobs.recent(db, 0)}
    assert found == {(True, MASTER_HOST), (False, "")}


def test_a_payload_keeps_its_limits_and_an_old_one_has_none(tmp_path):
    with migrated(tmp_path) as db:
        old = next(jobs.live(db))
        assert submissions.payload(db, old.number)[-2:] == ({}, ())
        payload = Payload(("true",), {"A": "b"}, limits={"stack": -1, "as": 2**40}, own_variables=("A",))
        assert submissions.payload(db, submissions.add(db, old.owner, old.request, payload, 0, None)) == payload


def test_each_instance_has_its_own_lasting_secret(tmp_path):
    def secret_of(name):
        with contextlib.closing(database.open_for_writing(tmp_path / name)) as db:
            return database.secret(db)

    assert secret_of("a") == secret_of("a") != secret_of("b")
    assert len(secret_of("a")) == 32
