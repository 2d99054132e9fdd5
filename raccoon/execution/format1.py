"""Taking over the jobs that a release of format 1 left running. Only this module reads its files.

There, every job has a shepherd on the master, in `spool/ID.ATTEMPT`, whose `spec` file describes it. That shepherd
stays: it understands a Control, and its answer reads as a Status. A real node has no shepherds. Its daemon kept a file
for each lease in `leases/`, and the job's files at a path of its own.
"""

import contextlib
import json
import os
from collections.abc import Iterable, Iterator
from typing import Any

from raccoon.execution.records import Inherited, LeaseRecord, uptime
from raccoon.model.allocation import AGENT_FILE
from raccoon.model.job import Usage
from raccoon.model.reason import NO_REASON, Code, Reason
from raccoon.model.states import State
from raccoon.protocol.leases import Ending, Lease, Orders, Phase, Result
from raccoon.system import processes
from raccoon.system.processes import Key

_CODES = {State.TIMEOUT: Code.TIME_LIMIT, State.LOST: Code.SHEPHERD_LOST, State.CANCELLED: Code.TERMINAL_CLOSED}
_UNREADABLE = (OSError, ValueError, TypeError, LookupError)


def result_from(data: dict[str, Any]) -> Result:
    """Read a shepherd's `exit` file."""
    started_at, ended_at = data["started_at"], float(data["ended_at"])
    exit_code, signal = data["exit_code"], data["signal"]
    if data["outcome"] is None:
        ending = Ending(State.CANCELLED, Reason(Code.CANCELLED, "it was told to stop"), ordered=True)
    elif (outcome := State(data["outcome"])) is State.COMPLETED:
        ending = Ending(outcome, NO_REASON)
    else:
        code = _CODES.get(outcome) or (Code.EXIT_STATUS if exit_code else Code.SIGNAL if signal else Code.OTHER)
        ending = Ending(outcome, Reason(code, str(data["reason"])))
    usage = Usage(float(data["cpu_seconds"]), int(data["peak_memory_bytes"]), float(data["wall_seconds"] or 0))
    elapsed = None if started_at is None else ended_at - started_at
    return Result(ending, ended_at, usage, elapsed, exit_code=exit_code, signal=signal)


def claimed_processes(rest_of_header: bytes) -> list[Key]:
    """Read the program's /proc `stat` line, which ends the first line of a claim."""
    first = processes.from_stat(rest_of_header + b"\n") if rest_of_header else None
    return [first.key] if first else []


def note_starting_jobs(spool: str, lease_ids: Iterable[str]) -> None:
    """Make a directory for each starting job that has none yet, so that it is known never to have begun."""
    for lease_id in lease_ids:
        os.makedirs(f"{spool}/{lease_id}", exist_ok=True)


def record_from_spec(directory: str, node: str) -> LeaseRecord:
    """Make the lease for a spool directory that has none. Without a readable `spec`, it admits no steps."""
    lease = Lease(os.path.basename(directory), "", "", -1, -1, node, {})
    with contextlib.suppress(*_UNREADABLE):
        spec = _load(f"{directory}/spec")
        lease = lease._replace(**{key: spec[key] for key in ("tag", "user", "uid", "gid", "stderr")})
        lease = lease._replace(cpus={name: 1 for name, _, transport, *_ in _places(directory) if transport == "local"})
    is_claimed = os.path.exists(f"{directory}/claimed")
    stop = Ending(State.QUEUED, Reason(Code.NODE_RESTARTED, f"the node daemon on {lease.host} was restarted"))
    return LeaseRecord(
        lease, processes.boot_id(), uptime(), Phase.READY, None, stop=None if is_claimed else stop, needs_epilogue=True
    )


def records_on_node(node_directory: str, node: str) -> Iterator[LeaseRecord]:
    """Convert a real node's leases. Each old file is removed once the caller has stored its record."""
    leases = f"{node_directory}/leases"
    for name in os.listdir(leases) if os.path.isdir(leases) else ():
        if name.endswith(".json"):
            try:
                record = _convert(_load(f"{leases}/{name}"), leases, node)
            except _UNREADABLE:
                continue
            yield record
            os.unlink(f"{leases}/{name}")


def _convert(old: dict[str, Any], leases: str, node: str) -> LeaseRecord:
    terms, report = old["terms"], old["report"]
    directory = f"{leases}/{terms['id']}"
    lease_id = os.path.basename(terms["folder"])
    lease = Lease(
        *(lease_id, terms["id"], terms["user"], terms["uid"], -1, next(iter(terms["cpus"]), node), terms["cpus"]),
        directory=directory,
        memory_bytes=terms["memory_bytes"],
        cpu_seconds=terms["cpu_seconds"],
    )
    stop = None
    if report["phase"] != "ready":
        reason = Reason(Code.OTHER, report["reason"] or f"its lease on {lease.host} had ended")
        stop = Ending(State.FAILED, reason, ordered=not report["reason"], interrupted=True)
    inherited = Inherited(
        steps=tuple((pid, start) for pid, start, _ in old["steps"]),
        usage=Usage(old["closed_cpu_seconds"], report["peak_memory_bytes"]),
        links=tuple(_link_other_paths(directory, terms["folder"])),
    )
    suspended_by = "admin" if terms["suspended"] else ""
    return LeaseRecord(
        lease,
        boot_id=_load_boot_id(f"{os.path.dirname(leases)}/lock"),
        granted_at=(old["_running_since"] or uptime()) - old["_used_seconds"],
        phase=Phase.READY,
        orders=Orders(terms["seconds"], grace_seconds=terms["grace_seconds"], suspended_by=suspended_by),
        stop=stop,
        cores=tuple(old["cores"]),
        needs_epilogue=old["had_prologue"] and report["phase"] != "clean",
        inherited=inherited,
    )


def _link_other_paths(directory: str, on_master: str) -> Iterator[str]:
    """Link the paths of the job's files on the master and on its first node, which later steps will name."""
    hosts, _, leases, tag = directory.rsplit("/", 3)
    with contextlib.suppress(*_UNREADABLE):
        first_node = _places(directory)[0][0].split(".")[0].lower()
        for path in (on_master, f"{hosts}/{first_node}/{leases}/{tag}"):
            if not os.path.lexists(path):
                os.makedirs(os.path.dirname(path), exist_ok=True)
                os.symlink(directory, path)
                yield path


def state_on_node(node_directory: str) -> dict[str, Any] | None:
    """Read the settings and logins that the old node daemon kept, in the form of the new one's state file."""
    with contextlib.suppress(*_UNREADABLE):
        old = _load(f"{node_directory}/leases/state")
        logins = [dict(zip(("pid", "start_ticks", "uid", "connection"), login, strict=True)) for login in old["logins"]]
        return {"settings": old["settings"], "logins": logins, "boot_id": _load_boot_id(f"{node_directory}/lock")}
    return None


def _places(directory: str) -> list[Any]:
    with open(f"{directory}/{AGENT_FILE}", "rb") as file:
        return list(json.loads(file.readlines()[-1])["places"])


def _load(path: str) -> Any:
    with open(path, "rb") as file:
        return json.load(file)


def _load_boot_id(lock_file: str) -> str:
    with open(lock_file, encoding="ascii") as file:
        return file.read()
