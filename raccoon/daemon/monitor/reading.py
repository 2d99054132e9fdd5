"""Turns sources' answers into samples of the hosts that they may speak for. Translate thread only."""

import logging
import re
import time
from collections.abc import Collection, Iterator

from raccoon.daemon.monitor.hosts import HostTable
from raccoon.daemon.monitor.poller import DESCRIPTION, Answer
from raccoon.daemon.monitor.polling import Wish
from raccoon.daemon.monitor.sources import Source
from raccoon.metrics.positional import Layout, NeedsLayout, is_positional, read_layout, with_field_names
from raccoon.metrics.replies import MAX_HOSTS, HostReply, read_reply
from raccoon.metrics.sample import read_sample
from raccoon.metrics.sexp import Garbage
from raccoon.model.text import from_bytes, printable
from raccoon.turns import in_turns

TURN_SECONDS = 0.0003
# gmetad makes a folder of it, beside its own __SummaryInfo__.
_HOST_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,199}")
# ClusterShell, which folds names for the log and the status page, refuses a larger number.
_HUGE_NUMBER = re.compile(r"[0-9]{101}")
_QUIET_SECONDS = 3600
_MAX_COMPLAINTS = 1000
log = logging.getLogger(__name__)


class Reader:
    def __init__(self, table: HostTable) -> None:
        self._table = table
        self._layouts: dict[Source, dict[str | None, Layout]] = {}
        self._complained_at: dict[tuple[Source, str], float] = {}

    def keep_only(self, sources: Collection[Source]) -> None:
        self._layouts = {source: self._layouts[source] for source in self._layouts.keys() & sources}

    def read(self, answer: Answer) -> Wish:
        source, text = answer.source, from_bytes(answer.data)
        if answer.request == DESCRIPTION:
            return self._read_description(source, text)
        problem, wish, count = answer.problem, Wish.NOTHING, 0
        try:
            for name, reply in _spoken_for(source, read_reply(text)):
                count += 1
                if not self._take(source, name, reply, answer):
                    wish = Wish.DESCRIPTION
        except Garbage as error:
            problem = problem or f"sends garbage: {error}"
        if count < len(source.nodes):
            # The daemon of the local nodes answers before it has been told their names.
            problem = problem or "does not report it"
        self._table.note_problem(source, problem)
        # A node daemon is often just about to start; its node is logged if it goes down.
        if problem and not source.nodes:
            self._complain(source, "its answers", f"{source} {problem}")
        return Wish.RETRY if problem and wish is Wish.NOTHING else wish

    def _take(self, source: Source, name: str, reply: HostReply, answer: Answer) -> bool:
        """Returns False if the source's description is needed."""
        try:
            if not _HOST_NAME.fullmatch(name):
                raise Garbage("a name is a letter or digit and then up to 199 letters, digits, '.', '_' or '-'")
            if _HUGE_NUMBER.search(name):
                raise Garbage("a name has at most 100 digits in a row")
            if reply.fault:
                raise Garbage(reply.fault)
            categories = reply.categories
            if is_positional(categories):
                if source not in self._layouts:
                    return False
                layouts = self._layouts[source]
                categories = with_field_names(categories, layouts.get(reply.name) or next(iter(layouts.values()), {}))
            sample = read_sample(categories)
            peer = answer.peer if source.nodes or reply.name is None else ""
            if not self._table.take(source, name, sample, peer or sample.address, answer.at):
                message = f"{source} reports hosts past the limit of {MAX_HOSTS:,}, which are ignored"
                self._complain(source, "its number of hosts", message)
        except Garbage as error:
            fault = f"its samples are ignored, because {printable(str(error))}"
            self._table.note_fault(source, name, fault)
            self._complain(source, name[:200], f"host {name[:200]}, from {source}: {fault}")
            return not isinstance(error, NeedsLayout)
        return True

    def _read_description(self, source: Source, text: str) -> Wish:
        try:
            layouts = {reply.name: read_layout(reply.categories) for reply in read_reply(text)}
        except Garbage:
            layouts = {}
        if layouts == self._layouts.get(source):
            return Wish.NOTHING
        first = source not in self._layouts
        self._layouts[source] = layouts
        # Only once, or a source whose description keeps changing would be polled without a pause.
        return Wish.SAMPLE if first else Wish.NOTHING

    def _complain(self, source: Source, subject: str, message: str) -> None:
        """Once, until the subject has given no cause for an hour."""
        now, key = time.monotonic(), (source, subject)
        last = self._complained_at.pop(key, None)
        if len(self._complained_at) >= _MAX_COMPLAINTS:
            oldest = next(iter(self._complained_at))
            if now - self._complained_at[oldest] < _QUIET_SECONDS:
                return
            del self._complained_at[oldest]
        self._complained_at[key] = now
        if last is None or now - last > _QUIET_SECONDS:
            log.warning("%s", message)


def _spoken_for(source: Source, replies: Iterator[HostReply]) -> Iterator[tuple[str, HostReply]]:
    if len(source.nodes) == 1:
        # A node's daemon speaks for that node alone, whatever it calls itself.
        (node,) = source.nodes
        if offered := list(replies):
            yield node, next((reply for reply in offered if reply.name == node), offered[0])
        return
    seen = set()
    for reply in in_turns(replies, TURN_SECONDS):
        name = reply.name or source.bare_name
        if name.lower() not in seen and (not source.nodes or name in source.nodes):
            seen.add(name.lower())
            yield name, reply
