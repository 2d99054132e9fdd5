"""When each source is asked. Runs on the reactor.

A source is not asked again until its last reply has been read, so replies cannot pile up, and none waits for another.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from enum import Enum, auto
from pathlib import Path
from typing import Any

from raccoon.daemon.monitor.poller import DESCRIPTION, SAMPLE, Answer, Poller
from raccoon.daemon.monitor.sources import Source

# Sources asked in one turn of the reactor, which has Maui and users to serve in between.
_BATCH = 25
_GATHER_SECONDS = 0.01
_FIRST_RATES_SECONDS = 0.4


class Wish(Enum):
    """What the reader of a reply wants next, without waiting for the next round."""

    NOTHING = auto()
    DESCRIPTION = auto()
    SAMPLE = auto()
    RETRY = auto()


class Polling:
    def __init__(self, reactor: Any, read: Callable[[Sequence[Answer]], Future[list[Wish]]]) -> None:
        self._reactor, self._read = reactor, read
        self._interval = 0.0
        self._pollers: dict[Source, Poller] = {}
        self._busy: set[Poller] = set()
        self._unread: dict[Poller, Answer] = {}
        self._failures: dict[Poller, int] = {}  # in a row; no entry until the first answer
        reactor.addSystemEventTrigger("before", "shutdown", self.configure, (), 0)

    def configure(self, sources: Sequence[Source], interval: float) -> None:
        self._interval = interval
        old = self._pollers
        self._pollers = {source: old.get(source) or Poller(self._reactor, source, self._answered) for source in sources}
        for poller in (old[source] for source in old.keys() - self._pollers.keys()):
            poller.close()
            self._busy.discard(poller)
            self._failures.pop(poller, None)

    def ask_all(self) -> None:
        self._ask_some(iter(list(self._pollers.values())))

    def _ask_some(self, pollers: Iterator[Poller]) -> None:
        for count, poller in enumerate(pollers, 1):
            self._ask(poller)
            if count == _BATCH:
                self._reactor.callLater(0.005, self._ask_some, pollers)
                return

    def _ask(self, poller: Poller, request: bytes = SAMPLE) -> None:
        if poller not in self._busy and self._pollers.get(poller.source) is poller:
            self._busy.add(poller)
            poller.ask(request)

    def _answered(self, poller: Poller, answer: Answer) -> None:
        if not self._unread:
            # Waking another thread costs as much as reading a host, so answers cross together.
            self._reactor.callLater(_GATHER_SECONDS, self._pass_on)
        self._unread[poller] = answer

    def _pass_on(self) -> None:
        answers, self._unread = self._unread, {}
        future = self._read(tuple(answers.values()))
        future.add_done_callback(lambda _: self._reactor.callFromThread(self._were_read, answers, future))

    def _were_read(self, answers: dict[Poller, Answer], wishes: Future[list[Wish]]) -> None:
        self._busy.difference_update(answers)
        for poller, wish in zip(answers, wishes.result(), strict=True):
            if self._pollers.get(poller.source) is poller:
                self._go_on(poller, wish)

    def _go_on(self, poller: Poller, wish: Wish) -> None:
        earlier_failures = self._failures.get(poller)
        self._failures[poller] = (earlier_failures or 0) + 1 if wish is Wish.RETRY else 0
        if wish in (Wish.DESCRIPTION, Wish.SAMPLE):
            self._ask(poller, DESCRIPTION if wish is Wish.DESCRIPTION else SAMPLE)
        elif wish is Wish.RETRY:
            # It may be starting, or restarting. Trying a local socket costs next to nothing.
            first, growth = (0.03, 1.15) if isinstance(poller.source.address, Path) else (0.1, 2)
            delay = first * growth ** min(earlier_failures or 0, 100)
            if delay < self._interval:
                self._reactor.callLater(delay, self._retry, poller)
        elif earlier_failures != 0 and poller.source.nodes and self._interval > 2 * _FIRST_RATES_SECONDS:
            self._reactor.callLater(_FIRST_RATES_SECONDS, self._ask, poller)

    def _retry(self, poller: Poller) -> None:
        if self._failures.get(poller):
            self._ask(poller)
