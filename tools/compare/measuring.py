"""Rows of the table, and the timing behind them."""

import statistics
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

Words = Sequence[str | Path]


class Row(NamedTuple):
    work: str
    unit: str
    ours: float
    against: str = ""
    theirs: float | None = None
    at_most: float | None = None  # on the ratio if there is a peer, and else on our own figure
    at_least: float | None = None

    def markdown(self) -> str:
        judged = self.ours if self.theirs is None else self.ours / self.theirs
        peer = "" if self.theirs is None else f"{self.against} {_figure(self.theirs)} {self.unit}"
        ratio = "" if self.theirs is None else f"{judged:.3g}"
        unit = f" {self.unit}" if self.theirs is None else ""
        target = ""
        if self.at_most is not None:
            target = f"at most {self.at_most:g}{unit}: {'met' if judged <= self.at_most else '**missed**'}"
        if self.at_least is not None:
            target = f"at least {self.at_least:g}{unit}: {'met' if judged >= self.at_least else '**missed**'}"
        return f"| {self.work} | {_figure(self.ours)} {self.unit} | {peer} | {ratio} | {target} |"


HEADING = "| Work | Raccoon | Against | Ratio | Target |\n|---|---|---|---|---|"


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def milliseconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return 1000 * (time.perf_counter() - start)


def medians(count: int, *samplers: Callable[[], float]) -> list[float]:
    """Taken in turn, so that a change in the machine's load falls on all alike."""
    rounds = [[sample() for sample in samplers] for _ in range(count)]
    return [statistics.median(column) for column in zip(*rounds, strict=True)]


def percentile_95(values: Sequence[float]) -> float:
    return statistics.quantiles(values, n=20)[-1]


def wait_until(condition: Callable[[], object], seconds: float = 600, pause: float = 0.05) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"gave up after {seconds} s")
        time.sleep(pause)


class System:
    """A batch system's commands, run in its own folder."""

    def __init__(self, folder: Path, environment: Mapping[str, str]) -> None:
        folder.mkdir()
        self.folder, self.environment = folder, dict(environment)

    def run(self, *words: str | Path) -> str:
        return subprocess.run(
            words, env=self.environment, cwd=self.folder, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, check=True
        ).stdout.decode()

    def timed(self, *words: str | Path) -> Callable[[], float]:
        return lambda: milliseconds(lambda: self.run(*words))

    def start_delay(self, *submit: str | Path) -> float:
        """Milliseconds from calling the command to the first instruction of the job."""
        script, mark = self.folder / "first", self.folder / "began"
        script.write_text(f"#!/bin/sh\nexec date +%s.%N > {mark}\n")
        script.chmod(0o755)
        mark.unlink(missing_ok=True)
        called = time.time()
        self.run(*submit, script)
        wait_until(lambda: mark.exists() and mark.read_text())
        return 1000 * (float(mark.read_text()) - called)
