"""Makes the reply to a query. Runs on the web thread, and is first imported there, when somebody looks."""

import contextlib
import gzip
from http import HTTPStatus

from raccoon.daemon.core import Core
from raccoon.daemon.web.reply import Reply
from raccoon.model.errors import Fault, RaccoonError
from raccoon.model.job import parse_id
from raccoon.store import database
from raccoon.store import jobs as stored_jobs
from raccoon.web import pages, prometheus
from raccoon.web.query import Query
from raccoon.web.snapshot import Snapshot

FINISHED_JOBS = 200
_LAST_EVENTS = 100
_WIKI_SECONDS = 2
_STATUSES = {Fault.NOT_FOUND: HTTPStatus.NOT_FOUND, Fault.INVALID: HTTPStatus.BAD_REQUEST}


def render(snapshot: Snapshot, query: Query, core: Core) -> Reply:
    status, content_type = HTTPStatus.OK, "text/html; charset=utf-8"
    if query.view == "metrics":
        content_type, body = prometheus.CONTENT_TYPE, prometheus.exposition(snapshot)
    else:
        try:
            with database.storage_faults("cannot read the database"):
                body = _page(snapshot, query, core)
        except RaccoonError as error:
            status = _STATUSES.get(error.code, HTTPStatus.SERVICE_UNAVAILABLE)
            body = pages.refusal(snapshot, query, str(error))
    return Reply(status, content_type, body, gzip.compress(body, 3))


def _page(snapshot: Snapshot, query: Query, core: Core) -> bytes:
    match query.view:
        case "job":
            with contextlib.closing(database.open_for_reading(core.instance.database)) as db:
                if (job := next(stored_jobs.named(db, *parse_id(query.id)), None)) is None:
                    raise RaccoonError(f"there is no job {query.id}", Fault.NOT_FOUND)
                events = stored_jobs.events(db, job)[-_LAST_EVENTS:]
            return pages.job(snapshot, query, job, events)
        case "queue" if query.show == "finished":
            with contextlib.closing(database.open_for_reading(core.instance.database)) as db:
                return pages.queue(snapshot, query, stored_jobs.last_finished(db, FINISHED_JOBS))
        case "queue":
            return pages.queue(snapshot, query, ())
        case "node":
            if query.name not in snapshot.nodes and query.name not in snapshot.hosts:
                raise RaccoonError(f"there is no node {query.name!r}", Fault.NOT_FOUND)
            return pages.node(snapshot, query)
        case "allocations":
            policy, now = core.policy, snapshot.now
            try:
                books = core.wiki.call(lambda: (policy.allocations(now), policy.shares(now))).result(_WIKI_SECONDS)
            except TimeoutError:
                raise RaccoonError("the daemon is too busy to add up the allocations", Fault.UNREACHABLE) from None
            return pages.allocations(snapshot, query, *books)
        case "nodes":
            return pages.node_list(snapshot, query)
        case "schedule":
            return pages.schedule(snapshot, query)
        case _:
            return pages.cluster(snapshot, query)
