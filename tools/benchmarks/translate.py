#!/usr/bin/env python3
"""What it costs a real daemon to translate many nodes: CPU per round, memory, and how much longer users wait."""

import argparse
import itertools
import os
import socket
import socketserver
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil

from raccoon.client import Client

BIN = Path(sys.executable).parent
INTERVAL_SECONDS = 4


def reply(nodes: int, cpus: int, round_number: int) -> bytes:
    """Each node gives 30 metrics, and all of its counters move."""
    ticks = 10**7 + round_number * INTERVAL_SECONDS * 100

    def node(number: int) -> str:
        shares = {"user": 5, "nice": 100, "system": 10, "idle": 2, "iowait": 50, "steal": 90}
        cpu = "".join(f"({state}{f' {ticks // share + number}' * cpus})" for state, share in shares.items())
        counts = {"rxbytes": 9000, "rxpackets": 9, "txbytes": 4000, "txpackets": 4}
        net = "".join(f"({field} {ticks} {ticks * rate + number} {ticks * 2})" for field, rate in counts.items())
        return (
            f"(n{number} ((cpuinfo {cpu})(avenrun (avenrun {ticks % 9000 + number} 2048 1024))"
            f"(time (timestamp {ticks * 10:#x})(jiffies {ticks}))(netinfo (name lo eth0 ib0){net})"
            f"(meminfo (total 16777216)(free {ticks % 10**6 + number})(buffer 2560)(shared 300))"
            "(swapinfo (total 246997)(used 9213)(pagecache 21721))"
            "(fsinfo (size 66053021)(available 20818699)(blocksize 4096))"
            "(sysinfo (os Linux)(release 6.1.0)(arch x86_64)(boottime 1700000000)(running 3)(processes 200))))"
        )

    return f"({''.join(map(node, range(nodes)))})\n".encode()


def dump(endpoint: str) -> bytes:
    host, _, port = endpoint.rpartition(":")
    with socket.create_connection((host, int(port))) as connection, connection.makefile("rb") as stream:
        return stream.read()


def latencies_ms(client: Client, seconds: float) -> list[float]:
    """Of a submission, which needs the reactor, the xmlrpc thread and the wiki thread."""
    found, end = [], time.monotonic() + seconds
    while (start := time.monotonic()) < end:
        client.submit(["true"], processors=1, wall_seconds=60, hold=True)
        found.append((time.monotonic() - start) * 1000)
        time.sleep(0.01)
    return found


def measure(client: Client, asked: threading.Semaphore, idle_ms: list[float], rounds: int) -> None:
    status = client.status()
    daemon, endpoint = psutil.Process(status["pid"]), status["endpoints"]["ganglia"]
    spent, busy_ms = [], []
    for _ in range(2):
        asked.acquire()
    for _ in range(rounds + 1):
        asked.acquire()
        spent.append(sum(daemon.cpu_times()[:2]))
        time.sleep(INTERVAL_SECONDS * 0.7)
        document = dump(endpoint)
    per_round = statistics.median(after - before for before, after in itertools.pairwise(spent))
    for _ in range(rounds):
        asked.acquire()
        busy_ms += latencies_ms(client, per_round)
    print(f"document: {document.count(b'<METRIC '):,} metrics in {len(document) / 1e6:.0f} MB")
    print(f"CPU for one round in and one poll out: {per_round:.2f} s")
    print(f"memory: {daemon.memory_info().rss / 1e6:.0f} MB")
    for name, found in (("idle", idle_ms), ("translating", busy_ms)):
        print(f"submit, 95th percentile, {name}: {statistics.quantiles(found, n=20)[-1]:.1f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=5000)
    parser.add_argument("--cpus", type=int, default=4, help="on each node")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    replies = iter([reply(options.nodes, options.cpus, number) for number in range(2 * options.rounds + 5)])
    asked = threading.Semaphore(0)

    class Supermon(socketserver.StreamRequestHandler):
        def handle(self) -> None:
            for _, data in zip(self.rfile, replies, strict=False):
                asked.release()
                self.wfile.write(data)

    with tempfile.TemporaryDirectory() as home, socketserver.TCPServer(("127.0.0.1", 0), Supermon) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        os.environ["RACCOON_HOME"] = home
        subprocess.run([BIN / "raccoon", "up"], check=True, capture_output=True)
        try:
            client = Client(home)
            idle_ms = latencies_ms(client, 2)
            source = f"127.0.0.1:{server.server_address[1]}"
            Path(home, "raccoon.yaml").write_text(f"supermon: {{interval: {INTERVAL_SECONDS}s, sources: ['{source}']}}")
            subprocess.run([BIN / "raccoon", "reload"], check=True, capture_output=True)
            measure(client, asked, idle_ms, options.rounds)
        finally:
            subprocess.run([BIN / "raccoon", "down", "--cancel"], check=True, capture_output=True)


if __name__ == "__main__":
    main()
