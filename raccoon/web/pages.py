"""Each page as HTML. Every value is escaped, and characters that do not print are written out."""

import math
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, Generic, TypeVar

import jinja2
from markupsafe import Markup

from raccoon.model.job import Job
from raccoon.model.node import NodeState
from raccoon.model.reason import Code
from raccoon.model.states import State
from raccoon.model.text import counted, printable
from raccoon.policy.allocations import Account, Window
from raccoon.policy.engine import FacilityShare
from raccoon.turns import in_turns
from raccoon.web import charts, nodes, wording
from raccoon.web.jobs import Jobs, count_queues
from raccoon.web.query import MAX_SEARCH_LENGTH, SPANS, Query
from raccoon.web.schedule import Schedule
from raccoon.web.snapshot import Snapshot

T = TypeVar("T")
PAGE_ROWS = 50
MAX_MAP_CELLS = 4096
_SLOW_SECONDS = 10
_THREAD_WORK = {
    "wiki": "Jobs and nodes",
    "translate": "Load and other figures",
    "xmlrpc": "Submissions",
    "accounting": "The accounting logs",
}


def _shown(value: object) -> object:
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value


_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("raccoon.web"),
    autoescape=True,
    finalize=_shown,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_FILTERS = (wording.number, wording.percent, wording.share, wording.size, wording.rate, wording.duration)
_templates.filters |= {each.__name__: each for each in (*_FILTERS, wording.moment, wording.node_set, counted)}
_templates.globals |= {"MAX_SEARCH_LENGTH": MAX_SEARCH_LENGTH, "SPANS": SPANS}


class _Paged(Generic[T]):
    """One page of a list. Past the end it is the last one, because lists shrink while a page is open."""

    def __init__(self, items: Sequence[T], query: Query) -> None:
        self.total, self.count = len(items), max(1, math.ceil(len(items) / PAGE_ROWS))
        self.number = min(query.page, self.count)
        self.skipped = (self.number - 1) * PAGE_ROWS
        self.items = items[self.skipped : self.skipped + PAGE_ROWS]


def _warnings(snapshot: Snapshot) -> Iterator[str]:
    for name, state in snapshot.daemon.threads.items():
        busy = snapshot.daemon.busy_seconds[name]
        if name in _THREAD_WORK and (state != "ok" or busy > _SLOW_SECONDS):
            how = "has died" if state == "dead" else f"has been stuck for {wording.duration(busy)}"
            yield f"{_THREAD_WORK[name]} may be out of date: the daemon's {name} thread {how}."
    latest = max((host.reported_at for host in snapshot.hosts.values()), default=snapshot.now)
    silence = snapshot.now - max(latest, snapshot.daemon.started_at)
    if silence > max(_SLOW_SECONDS, 3 * snapshot.sample_seconds):
        yield f"Load and other figures are stale: no node has reported for {wording.duration(silence)}."


def _render(template: str, snapshot: Snapshot, query: Query, **values: Any) -> bytes:
    values |= {"snapshot": snapshot, "now": snapshot.now, "query": query, "warnings": list(_warnings(snapshot))}
    values["zone"] = time.strftime("%Z")
    return "".join(in_turns(_templates.get_template(f"{template}.html").generate(values))).encode()


def cluster(snapshot: Snapshot, query: Query) -> bytes:
    rows, queues = nodes.all_rows(snapshot), count_queues(snapshot)
    usable = [node for node in snapshot.nodes.values() if node.state is NodeState.UP]
    return _render(
        "cluster",
        snapshot,
        query,
        cells=rows[:MAX_MAP_CELLS],
        hosts=len(rows),
        states=Counter(node.state.value for node in snapshot.nodes.values()),
        troubles=nodes.troubles(rows),
        queues=queues,
        cpus=sum(node.cpus for node in snapshot.nodes.values()),
        used_cpus=sum(snapshot.used_cpus.values()),
        free_cpus=sum(max(0, node.cpus - snapshot.used_cpus.get(node.name, 0)) for node in usable),
        charts=charts.of_cluster(snapshot),
    )


def schedule(snapshot: Snapshot, query: Query) -> bytes:
    jobs = Jobs(snapshot)
    rows = nodes.matching([nodes.row_of(snapshot, name) for name in in_turns(snapshot.nodes)], query.words)
    plan = Schedule(snapshot, jobs.planned.values(), query.span)
    paged = _Paged(plan.bands(rows) if len(rows) > PAGE_ROWS else [[row] for row in rows], query)
    unplanned = sum(job.state is State.QUEUED for job in in_turns(snapshot.waiting.values())) - len(jobs.planned)
    return _render("schedule", snapshot, query, plan=plan, paged=paged, jobs=jobs, unplanned=unplanned)


def queue(snapshot: Snapshot, query: Query, finished: Sequence[Job]) -> bytes:
    jobs = Jobs(snapshot)
    listed = finished if query.show == "finished" else jobs.listed(query.show)
    held = sum(job.state is State.HELD for job in in_turns(snapshot.waiting.values()))
    counts = {"running": len(snapshot.active), "queued": len(snapshot.waiting) - held, "held": held}
    paged = _Paged(jobs.matching(listed, query.words), query)
    return _render("queue", snapshot, query, paged=paged, jobs=jobs, counts=counts, finished=finished)


def node_list(snapshot: Snapshot, query: Query) -> bytes:
    paged = _Paged(nodes.matching(nodes.all_rows(snapshot), query.words), query)
    return _render("nodes", snapshot, query, paged=paged)


def node(snapshot: Snapshot, query: Query) -> bytes:
    jobs, name = Jobs(snapshot), query.name
    here = [job for job in in_turns(snapshot.active.values()) if any(share.node == name for share in job.shares)]
    coming = (stay for stay in in_turns(jobs.planned.values()) if any(share.node == name for share in stay.shares))
    here += (stay.job for stay in sorted(coming, key=lambda stay: stay.start))
    row, host = nodes.row_of(snapshot, name), snapshot.hosts.get(name)
    return _render(
        "node", snapshot, query, row=row, host=host, here=here, jobs=jobs, charts=charts.of_host(snapshot, name)
    )


def job(snapshot: Snapshot, query: Query, found: Job, events: Sequence[tuple[float, str, str, Code]]) -> bytes:
    jobs = Jobs(snapshot)
    return _render("job", snapshot, query, row=jobs.row(found), events=events, jobs=jobs)


def allocations(
    snapshot: Snapshot,
    query: Query,
    accounts: Sequence[tuple[Account, Sequence[Window]]],
    shares: Sequence[FacilityShare],
) -> bytes:
    found = [
        each for each in accounts if all(word in f"{each[0].kind} {each[0].name}".casefold() for word in query.words)
    ]
    return _render("allocations", snapshot, query, paged=_Paged(found, query), shares=shares)


def refusal(snapshot: Snapshot, query: Query, message: str) -> bytes:
    return _render("refusal", snapshot, query, message=message)
