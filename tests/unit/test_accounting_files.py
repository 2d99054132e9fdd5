"""The daily files, from each state that a kill, a full disk or an administrator can leave them in."""

import contextlib
import os

import pytest

from raccoon.daemon.accounting.daily_files import DailyFiles
from raccoon.store import accounting, database

FIRST = "03/03/2025 23:59:58;Q;1.head;queue=q"
TASKS = ("03/03/2025 23:59:59;Q;2[].head;queue=\u00e9", "1,2")
NEXT_DAY = "03/04/2025 00:00:00;D;1.head;requestor=ann@head"
TASK_LINES = "03/03/2025 23:59:59;Q;2[1].head;queue=\u00e9\n03/03/2025 23:59:59;Q;2[2].head;queue=\u00e9\n"
WHOLE = {"20250303": f"{FIRST}\n{TASK_LINES}".encode(), "20250304": f"{NEXT_DAY}\n".encode()}


class Logs:
    def __init__(self, db, folder):
        self.db, self.folder, self.position = db, folder / "logs", folder / "position"

    def add(self, *entries):
        accounting.add(self.db, 0, entries, DailyFiles(self.folder, self.position).position.serial)

    def restart(self):
        DailyFiles(self.folder, self.position).catch_up(self.db)
        return {path.name: path.read_bytes() for path in self.folder.iterdir()}


@pytest.fixture
def logs(tmp_path, monkeypatch):
    """The first line is written, and the others are stored."""
    monkeypatch.setattr(os, "fsync", lambda _: None)
    with contextlib.closing(database.open_for_writing(tmp_path / "db")) as db:
        logs = Logs(db, tmp_path)
        logs.add((FIRST, ""))
        logs.restart()
        logs.add(TASKS, (NEXT_DAY, ""))
        yield logs


def test_a_write_that_stopped_after_any_byte_is_finished(logs):
    position = logs.position.read_bytes()
    first, second = WHOLE.values()
    for length in range(len(FIRST) + 1, len(first + second) + 1):
        logs.position.write_bytes(position)
        (logs.folder / "20250303").write_bytes(first[:length])
        (logs.folder / "20250304").write_bytes(second[: max(0, length - len(first))])
        assert logs.restart() == WHOLE


@pytest.mark.parametrize("spoil", [lambda path: path.unlink(), lambda path: path.write_text("{")])
def test_losing_the_position_repeats_nothing(logs, spoil):
    logs.restart()
    spoil(logs.position)
    assert logs.restart() == WHOLE


def test_a_file_that_was_rotated_away_gets_only_what_is_new(logs):
    (logs.folder / "20250303").unlink()
    assert logs.restart() == WHOLE | {"20250303": TASK_LINES.encode()}


def test_what_someone_else_wrote_is_kept_on_a_line_of_its_own(logs):
    (logs.folder / "20250303").write_text(f"{FIRST}\na note")
    assert logs.restart()["20250303"].decode() == f"{FIRST}\na note\n{TASK_LINES}"


def test_a_clock_set_back_adds_to_the_earlier_day(logs):
    late = FIRST.replace(";1.", ";3.")
    logs.add((late, ""))
    assert logs.restart() == WHOLE | {"20250303": WHOLE["20250303"] + f"{late}\n".encode()}


def test_pruning_spares_what_is_unwritten_and_an_emptied_table_goes_on(logs):
    assert accounting.remove_older(logs.db, 1, last_serial=1, limit=10) == 1
    assert logs.restart() == WHOLE
    assert accounting.remove_older(logs.db, 1, last_serial=3, limit=10) == 2
    logs.add((NEXT_DAY.replace(";1.", ";3."), ""))
    assert logs.restart()["20250304"].count(b";D;") == 2
