"""Translating many nodes' metrics, beside gmond; and answering Maui."""

import itertools
import socket
import statistics
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from tools.compare import gmond, systems
from tools.compare.measuring import Row, medians, milliseconds, percentile_95, wait_until
from tools.compare.supermon import INTERVAL_SECONDS, supermon
from tools.compare.systems import Raccoon

_NODES = 5000
_ROUNDS = 5
_UNDER_MAUI = "scheduler: maui\nwiki: {listen: '127.0.0.1:0'}\n"


def _exchange(endpoint: str, request: bytes = b"") -> bytes:
    host, _, port = endpoint.rpartition(":")
    with socket.create_connection((host, int(port))) as connection, connection.makefile("rb") as stream:
        connection.sendall(request)
        return stream.read()


def _wiki(endpoint: str, command: str) -> bytes:
    reply = _exchange(endpoint, f"{len(command) + 4:08}\nCMD={command}".encode())
    assert reply[9:].startswith(b"SC=0"), reply
    return reply


def _cpu_seconds(process: psutil.Process) -> float:
    return sum(process.cpu_times()[:2])


def _poll(endpoint: str) -> None:
    assert _exchange(endpoint).count(b"<METRIC ") >= _NODES * gmond.METRICS


def _gmond_figures(folder: Path) -> tuple[float, float]:
    with gmond.gmond(folder) as process:
        gmond.describe_metrics(_NODES)
        spent = []
        for number in range(_ROUNDS + 1):
            gmond.send_round(_NODES, number)
            _poll(f"127.0.0.1:{gmond.PORT}")
            spent.append(_cpu_seconds(process))
        return statistics.median(b - a for a, b in itertools.pairwise(spent)), process.memory_info().rss / 1e6


def _latencies(ours: Raccoon, wiki: str, seconds: float) -> list[tuple[float, float]]:
    found, end = [], time.monotonic() + seconds
    while time.monotonic() < end:
        job_ids: list[str] = []
        submit = milliseconds(lambda: job_ids.append(ours.submit("/bin/true")))  # noqa: B023
        found.append((milliseconds(lambda: _wiki(wiki, "GETJOBS ARG=0:ALL")), submit))
        ours.client.cancel(job_ids)
        time.sleep(0.01)
    return found


def translation_rows(folder: Path) -> Iterator[Row]:
    their_cpu, their_memory = _gmond_figures(folder / "gmond")
    with (
        supermon(_NODES, 2 * _ROUNDS + 6) as (source, polled),
        systems.raccoon(folder / "raccoon", _UNDER_MAUI) as ours,
    ):
        endpoints, daemon = ours.client.status()["endpoints"], ours.daemon
        idle = _latencies(ours, endpoints["wiki"], 4)
        ours.configure(f"{_UNDER_MAUI}supermon: {{interval: {INTERVAL_SECONDS}s, sources: ['{source}']}}")
        ours.quietly("reload")
        spent, busy = [], []
        for number in range(_ROUNDS + 3):
            polled.acquire()
            if number >= 2:
                spent.append(_cpu_seconds(daemon))
                time.sleep(INTERVAL_SECONDS * 0.7)
                _poll(endpoints["ganglia"])
        cpu, memory = statistics.median(b - a for a, b in itertools.pairwise(spent)), daemon.memory_info().rss / 1e6
        for _ in range(_ROUNDS):
            polled.acquire()
            busy += _latencies(ours, endpoints["wiki"], cpu)
    work = f"{_NODES:,} nodes with {gmond.METRICS} metrics: CPU for one round in and one poll out"
    yield Row(work, "s", cpu, "gmond", their_cpu, at_most=0.6)
    yield Row(f"Memory for those {_NODES:,} nodes", "MB", memory, "gmond", their_memory, at_most=0.2)
    for column, name in enumerate(("GETJOBS", "Submit")):
        calm, loaded = (percentile_95([sample[column] for sample in samples]) for samples in (idle, busy))
        work = f"{name}, 95th percentile, while they are translated: rise over the idle {calm:.1f} ms"
        yield Row(work, "ms", loaded - calm, at_most=15)


def wiki_rows(folder: Path) -> Iterator[Row]:
    nodes, jobs = 1000, 4000
    with systems.raccoon(folder / "raccoon", _UNDER_MAUI + systems.local_nodes(nodes, 4)) as ours:
        wiki = ours.client.status()["endpoints"]["wiki"]
        ids = [ours.submit("sleep", "3600", processors=4, wall_seconds=3600 + number) for number in range(jobs)]
        _wiki(wiki, "GETJOBS ARG=0:ALL")
        for node, job_id in enumerate(ids[:nodes]):
            _wiki(wiki, f"STARTJOB ARG={job_id} TASKLIST={':'.join([f'n{node}'] * 4)}")
        wait_until(lambda: not ours.client.jobs(state="starting"), pause=1)

        def poll_after_a_change() -> float:
            ours.client.cancel(ids.pop())
            return milliseconds(lambda: [_wiki(wiki, f"{query} ARG=0:ALL") for query in ("GETNODES", "GETJOBS")])

        (spent,) = medians(21, poll_after_a_change)
    yield Row(f"GETNODES and GETJOBS at {nodes:,} nodes and {jobs:,} jobs", "ms", spent, at_most=100)
