"""Letting other threads run. A thread that computes without a pause makes each of their steps wait 5 ms."""

import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")


def in_turns(items: Iterable[T], turn_seconds: float = 0.0002) -> Iterator[T]:
    """Shorter turns delay the others less, and cost this thread more."""
    clock = time.perf_counter
    until = clock() + turn_seconds
    for item in items:
        yield item
        if clock() > until:
            time.sleep(0)
            until = clock() + turn_seconds
