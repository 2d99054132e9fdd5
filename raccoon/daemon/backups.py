"""Copying an instance, and bringing a stopped one back to such a copy. Both run in the command, not in the daemon.

A backup knows nothing of what came after it. So a restore skips the ids that may have been given out since, and
lets no job run, and no mail go, that may already have.
"""

import contextlib
import json
import os
import shutil
import sqlite3
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import pydantic

from raccoon import __version__
from raccoon import instance as instances
from raccoon.daemon.ledger import Ledger
from raccoon.instance import Instance
from raccoon.model import transitions
from raccoon.model.errors import Fault, RaccoonError
from raccoon.model.states import State
from raccoon.node_names import fold
from raccoon.store import database, outbox
from raccoon.store import nodes as stored_nodes
from raccoon.system.files import sync_folder, write_durably

SKIPPED_IDS = 1_000_000
SKIPPED_IDS_PER_SECOND = 10
_MANIFEST = "backup.json"  # written last, so a backup without it is incomplete
_DATABASE = "raccoon.db"


class _Manifest(pydantic.BaseModel):
    made_at: float
    home: Path
    modes: dict[str, int]  # by file name; the copies themselves are private


class Restored(NamedTuple):
    next_id: int
    held: int
    active: int
    notes: list[str]


def _small_files(instance: Instance) -> list[Path]:
    return [instance.settings_file, instance.layout_file, instance.ports_file]


def make(instance: Instance, folder: Path) -> None:
    try:
        instance.database.stat()
    except FileNotFoundError:
        raise RaccoonError(f"there is no instance in {instance.home} to copy; RACCOON_HOME selects one") from None
    except PermissionError:
        raise RaccoonError(f"only the daemon's own user may copy {instance.home}", Fault.FORBIDDEN) from None
    is_new = not os.path.lexists(folder)
    if not is_new and not (folder.is_dir() and not any(folder.iterdir())):
        raise RaccoonError(f"{folder} already exists, and a backup overwrites nothing; name a new folder")
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if folder.stat().st_uid != os.geteuid():
        raise RaccoonError(f"{folder} belongs to another user, and a backup holds users' secrets; name a new folder")
    folder.chmod(0o700)
    try:
        files = [path for path in _small_files(instance) if path.exists()]
        modes = {path.name: path.stat().st_mode & 0o777 for path in files}
        manifest = {"raccoon": __version__, "made_at": time.time(), "home": str(instance.home), "modes": modes}
        _copy_database(instance.database, folder / _DATABASE)
        for path in files:
            write_durably(str(folder / path.name), path.read_bytes())
        write_durably(str(folder / _MANIFEST), json.dumps(manifest).encode())
    except BaseException:
        for path in folder.iterdir():
            path.unlink()
        if is_new:
            folder.rmdir()
        raise


def _copy_database(source: Path, target: Path) -> None:
    """Copy one snapshot, which keeps no writer waiting. A damaged database is refused."""
    target.touch(0o600)
    with (
        contextlib.closing(database.open_for_reading(source)) as db,
        database.storage_faults(f"cannot copy {source} to {target.parent}"),
    ):
        database.verify(db, source)
        db.execute("VACUUM INTO CAST(? AS TEXT)", (os.fsencode(target),))
    with target.open("rb") as file:
        os.fsync(file.fileno())


def _manifest(folder: Path) -> _Manifest:
    try:
        # Not pydantic's own JSON, which refuses a path that is not UTF-8.
        return _Manifest.model_validate(json.loads((folder / _MANIFEST).read_bytes()))
    except (FileNotFoundError, NotADirectoryError, ValueError):
        raise RaccoonError(f"{folder} is not a complete backup; name a folder that `raccoon backup` made") from None


def origin(folder: Path) -> Instance:
    return instances.at(_manifest(folder).home)


def restore(folder: Path, instance: Instance, next_id: int | None) -> Restored:
    """Nothing of the instance changes until the new database is complete, and its old state is kept."""
    manifest = _manifest(folder)
    age_seconds = max(0, time.time() - manifest.made_at)
    staging = Path(tempfile.mkdtemp(prefix="restoring.", dir=instance.home))
    try:
        _copy_database(folder / _DATABASE, staging / instance.database.name)
        with contextlib.closing(database.open_for_writing(staging / instance.database.name)) as db:
            next_id = _advance_ids(db, _last_id_of(instance), age_seconds, next_id)
            held, active = _set_jobs_aside(Ledger(db))
            notes = _keep_drains(db, instance)
        notes += _restore_small_files(folder, instance, manifest.modes)
        if instance.private.exists():
            kept = tempfile.mkdtemp(prefix=f"{instance.private.name}.before-restore.", dir=instance.home)
            instance.private.rename(kept)
            notes.append(f"the earlier state is kept in {kept}")
        staging.rename(instance.private)
        sync_folder(str(instance.home))
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    return Restored(next_id, held, active, notes)


def _last_id(db: sqlite3.Connection) -> int:
    return int(db.execute("SELECT coalesce(max(seq), 0) FROM sqlite_sequence WHERE name = 'submissions'").fetchone()[0])


def _last_id_of(instance: Instance) -> int:
    """The database that is being replaced may well be missing or damaged."""
    try:
        with contextlib.closing(database.open_for_reading(instance.database)) as db:
            return _last_id(db)
    except (RaccoonError, sqlite3.DatabaseError):
        return 0


def _advance_ids(db: sqlite3.Connection, last_seen: int, age_seconds: float, next_id: int | None) -> int:
    known = max(last_seen, _last_id(db))
    if next_id is None:
        next_id = 1 + max(known, _last_id(db) + SKIPPED_IDS + int(age_seconds * SKIPPED_IDS_PER_SECOND))
    elif next_id <= known:
        raise RaccoonError(f"--next-id {next_id} would repeat an id: those up to {known} have been given out")
    with database.transaction(db):
        db.execute("DELETE FROM sqlite_sequence WHERE name = 'submissions'")
        db.execute("INSERT INTO sqlite_sequence VALUES ('submissions', ?)", (next_id - 1,))
    return next_id


def _set_jobs_aside(ledger: Ledger) -> tuple[int, int]:
    """Keep the jobs from running again. Returns how many are held, and how many their nodes have to account for."""
    already_held = sum(job.state is State.HELD for job in ledger.waiting.values())
    with ledger.change() as change:
        outbox.remove_older(change.db, float("inf"))
        for job in ledger.waiting.values():
            if job.state is State.QUEUED:
                change.put(transitions.hold(job, "system", transitions.MAY_HAVE_RUN))
        for job in ledger.active.values():
            change.put(job := transitions.restore(job, change.now))
            if job.state is State.CLEANUP and not job.batch_host:
                change.put(transitions.finish(job))
    return len(ledger.waiting) - already_held, len(ledger.active)


def _keep_drains(db: sqlite3.Connection, instance: Instance) -> list[str]:
    """Carry over the drains of the database that is being replaced, which are later than the backup's."""
    try:
        with contextlib.closing(database.open_for_reading(instance.database)) as replaced:
            present = stored_nodes.load(replaced)
    except (RaccoonError, sqlite3.DatabaseError, ValueError):
        return ["nodes that were drained after the backup are back in service; `raccoon drain` drains them again"]
    restored = stored_nodes.load(db)
    changed = {
        name: node
        for name, node in present.items()
        if node.drained != restored.get(name, node._replace(drained="")).drained
    }
    with database.transaction(db):
        for name, node in changed.items():
            stored_nodes.save(db, name, restored.get(name, node)._replace(drained=node.drained))
    drained = [name for name, node in changed.items() if node.drained]
    return [f"{fold(drained)}: drained after the backup, and still so"] if drained else []


def _restore_small_files(folder: Path, instance: Instance, modes: dict[str, int]) -> list[str]:
    notes = []
    for path in _small_files(instance):
        saved = folder / path.name
        if saved.exists() and not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            write_durably(str(path), saved.read_bytes())
            path.chmod(modes.get(path.name, 0o600))
        elif saved.exists() and saved.read_bytes() != path.read_bytes():
            notes.append(f"{path} was left as it is, though it differs from {saved}")
    return notes
