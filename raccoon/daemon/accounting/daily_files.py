"""Copying the stored records to the daily files, each exactly once. Belongs to the accounting thread.

The saved position says where in which file the next row belongs; another day's rows belong at the start of theirs.
What already stands there is from a write that was interrupted, so only the rest is added. If something else stands
there, the file's end is saved as the position before anything is written. Nothing is ever cut from a file.
The position is not in the database, so restoring a backup repeats nothing either.
"""

import itertools
import json
import os
import sqlite3
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import pydantic

from raccoon.accounting.records import file_name, for_each_task
from raccoon.store import accounting
from raccoon.system.files import sync_folder, write_durably


class Position(NamedTuple):
    serial: int = 0  # of the last row that is in the files
    name: str = ""
    offset: int = 0


class DailyFiles:
    def __init__(self, folder: Path, position_file: Path) -> None:
        self._folder, self._position_file = folder, position_file
        # Replaced whole, so any thread may read it.
        self.position = _load(position_file)

    def catch_up(self, db: sqlite3.Connection) -> None:
        """After an OSError, or a kill at any point, calling it again is all that is needed."""
        while rows := accounting.page_after(db, self.position.serial):
            name, same_day = next(itertools.groupby(rows, lambda row: file_name(row.line)))
            self._append(name, list(same_day))

    def _append(self, name: str, rows: Sequence[accounting.Row]) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        with open(self._folder / name, "ab+") as file:
            size = file.seek(0, os.SEEK_END)
            if size == 0:
                sync_folder(str(self._folder))
            position = self.position if self.position.name == name else Position(self.position.serial, name, 0)
            in_step = position.offset <= size
            for row in rows if in_step else ():
                data = "".join(f"{line}\n" for line in for_each_task(row.line, row.tasks)).encode()
                there = os.pread(file.fileno(), min(len(data), max(0, size - position.offset)), position.offset)
                if not (in_step := data.startswith(there)):
                    break
                file.write(data[len(there) :])
                position = Position(row.serial, name, position.offset + len(data))
            if not in_step:
                # Someone moved, cut or wrote to the file, or the clock went back to its day.
                if size and os.pread(file.fileno(), 1, size - 1) != b"\n":
                    size += file.write(b"\n")
                position = Position(position.serial, name, size)
            file.flush()
            os.fsync(file.fileno())
        write_durably(str(self._position_file), json.dumps(position._asdict()).encode())
        self.position = position


def _load(path: Path) -> Position:
    try:
        return pydantic.TypeAdapter(Position).validate_json(path.read_bytes())
    except (FileNotFoundError, pydantic.ValidationError):
        # Every stored row is then compared with the files, and those that they lack are written.
        return Position()
