"""Letting other threads run. A thread that computes without a pause makes each of their steps wait 5 ms."""

import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")
_TURN_SECONDS = 0.0003


def in_turns(items: Iterable[T]) -> Iterator[T]:
    clock = time.perf_counter
    until = clock() + _TURN_SECONDS
    for item in items:
        yield item
        if clock() > until:
            time.sleep(0)
            until = clock() + _TURN_SECONDS
