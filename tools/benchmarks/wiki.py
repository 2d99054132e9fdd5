#!/usr/bin/env python3
"""The CPU time of one poll by Maui, GETNODES and GETJOBS together, from the request to the sealed reply.

It uses the daemon's own code and a real database. Nothing is launched: the nodes exist only as facts.
"""

import argparse
import gc
import random
import statistics
import tempfile
import time
from pathlib import Path

from twisted.internet.testing import MemoryReactor

from raccoon import instance
from raccoon.config.loading import load_settings
from raccoon.daemon import app, scheduling
from raccoon.daemon.core import Core
from raccoon.daemon.maui.service import Service
from raccoon.model import transitions
from raccoon.model.job import NO_TASK, Job, Owner
from raccoon.model.node import NodeFacts
from raccoon.model.request import JobRequest, Payload
from raccoon.model.states import State
from raccoon.store import submissions
from raccoon.wiki import envelope
from raccoon.wiki.framing import frame
from raccoon.wiki.requests import parse_request

CPUS = 16


def build(folder: str, nodes: int, jobs: int) -> tuple[Core, Service]:
    Path(folder, "raccoon.yaml").write_text(f"scheduler: maui\nnodes: [{{names: 'n[1-{nodes}]', properties: [ib]}}]\n")
    home = instance.at(folder)
    app.prepare_home(home)
    core = Core(home, load_settings(home), MemoryReactor())
    facts = NodeFacts("", True, cpus=CPUS, memory_bytes=64 << 30, load=7.5, os="Linux", arch="x86_64")
    core.inventory.take_facts({name: facts._replace(name=name) for name in core.inventory.nodes})
    service = Service(core, scheduling.install(core))
    chance = random.Random(1)
    with core.ledger.change() as change:
        for index in range(jobs):
            uid = 1000 + chance.randrange(200)
            owner = Owner(uid, f"user{uid}", 100, "users")
            processors = CPUS if index < nodes else chance.choice((1, 1, 4, 16, 64))
            request = JobRequest(processors, 60 * chance.randrange(1, 600), queue="batch", name="job")
            number = submissions.add(change.db, owner, request, Payload(("true",), {}), change.now, None)
            change.add([Job(str(number), number, NO_TASK, owner, request, change.now)])
    return core, service


def timed(service: Service, *payloads: str) -> tuple[float, int]:
    started, size = time.thread_time(), 0
    for payload in payloads:
        answer = service.answer(parse_request(payload.encode()))
        size += len(frame(envelope.seal(answer.payload, 1, time.time())))
    return 1000 * (time.thread_time() - started), size


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=1000)
    parser.add_argument("--jobs", type=int, default=4000)
    options = parser.parse_args()
    poll = ("CMD=GETNODES ARG=0:ALL", "CMD=GETJOBS ARG=0:ALL")
    with tempfile.TemporaryDirectory() as folder:
        core, service = build(folder, options.nodes, options.jobs)
        gc.freeze()  # as the daemon does once it has loaded its jobs
        first, _ = timed(service, *poll)
        starts = [
            timed(service, f"CMD=STARTJOB ARG={number} TASKLIST={':'.join([f'n{number}'] * CPUS)}")[0]
            for number in range(1, min(options.nodes, options.jobs) + 1)
        ]
        later = []
        for job in list(core.ledger.waiting.values())[:20]:
            core.ledger.put(transitions.stop(job, State.CANCELLED, "", time.time()))
            later.append(timed(service, *poll))
    steady = statistics.median(milliseconds for milliseconds, _ in later)
    print(f"{options.nodes:,} nodes, {options.jobs:,} jobs, {later[-1][1]:,} bytes of replies")
    print(f"first poll, with every job new: {first:.0f} ms")
    print(f"later polls, each after a change of order: median {steady:.0f} ms, {steady / first:.2f} of the first")
    print(f"STARTJOB: median {statistics.median(starts):.2f} ms")


if __name__ == "__main__":
    main()
