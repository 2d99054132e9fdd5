"""Why a queued job waits, and when it should start."""

from collections.abc import Sequence
from typing import NamedTuple

from raccoon.model.job import Job
from raccoon.model.node import NodeState
from raccoon.model.reason import Code, Reason
from raccoon.model.text import counted
from raccoon.sched.demand import Demand, Piece
from raccoon.sched.forecast import book_in_turn, book_soonest
from raccoon.sched.line import Snapshot, in_order
from raccoon.sched.placement import match
from raccoon.sched.planner import FOR_TURN, for_quota
from raccoon.sched.profile import NOW
from raccoon.sched.timeline import Booking, Timeline
from raccoon.sched.wording import clock, having, listed, qualities, sizes

_SAME_MOMENT_SECONDS = 0.01


class Explanation(NamedTuple):
    reason: Reason  # its text completes "job 12 ..."
    expected_at: float | None = None
    nodes: tuple[str, ...] = ()


def explain(snapshot: Snapshot, job: Job, now: float, otherwise: Reason = FOR_TURN) -> Explanation:
    """`otherwise` is the cause if nothing that can be seen here keeps the job from starting."""
    is_listed = any(other.id == job.id for other in snapshot.waiting)
    order = in_order(snapshot if is_listed else snapshot._replace(waiting=[*snapshot.waiting, job]), now)
    position = next((index for index, other in enumerate(order) if other.id == job.id), len(order))
    ahead = {other.id for other in order[:position]}
    cause = _cause(Timeline(snapshot.cluster, now), job, [b for b in snapshot.promised if b.job.id in ahead], otherwise)

    timeline = Timeline(snapshot.cluster, now)
    earlier, is_whole = book_in_turn(timeline, order[:position])
    if (booking := book_soonest(timeline, job)) is None:
        return Explanation(Reason(cause.code, f"{cause.text}; no start can be foreseen until that changes"))
    nodes = tuple(share.node for share in booking.shares)
    if not is_whole:
        when = f"not expected before {clock(booking.start, now)}, as {position:,} or more jobs are ahead of it"
    elif booking.start == job.request.begin_at:
        reserved = any(promise.job.id == job.id for promise in snapshot.promised)
        when = f"{listed(nodes)} {'is' if len(nodes) == 1 else 'are'} reserved for it from then"
        when = when if reserved else "expected then, if other jobs have not taken the processors"
    elif booking.start - now < _SAME_MOMENT_SECONDS:
        when = "expected at any moment"
    else:
        when = f"expected at {clock(booking.start, now)}{_occasion(timeline, booking, earlier)}"
    return Explanation(Reason(cause.code, f"{cause.text}; {when}"), booking.start, nodes)


def for_begin_time(job: Job, now: float) -> Reason:
    return Reason(Code.BEGIN_TIME, f"waits for its start time, {clock(job.request.begin_at, now)}")


def _occasion(timeline: Timeline, booking: Booking, earlier: Sequence[Booking]) -> str:
    cluster, names = timeline.cluster, {share.node for share in booking.shares}
    ending = [(job, job.shares) for job in cluster.active.values() if cluster.end_of(job) == booking.start]
    ending += [(other.job, other.shares) for other in earlier if other.end == booking.start]
    if ending:
        job, _ = max(ending, key=lambda entry: any(share.node in names for share in entry[1]))
        return f", when job {job.id} ends"
    return next((f", when {one.label} ends" for one in timeline.closures if one.end == booking.start), "")


def _cause(timeline: Timeline, job: Job, promised: Sequence[Booking], otherwise: Reason) -> Reason:
    cluster, now = timeline.cluster, timeline.now
    if job.request.begin_at > now:
        return for_begin_time(job, now)
    demand, quotas, end = timeline.demand(job), cluster.rules.quotas_of(job), timeline.end_if_started(job)
    if cluster.place_when_idle(demand) is None:
        return Reason(Code.NODES_DOWN, _missing_nodes(timeline, demand))
    if quota := timeline.lacking(quotas, end):
        if holders := list(cluster.holders_of(quota.key)):
            jobs = "jobs" if len(holders) > 1 else "job"
            return Reason(quota.code, f"waits for {quota.label}, held by {jobs} {listed(holders)}")
        return for_quota(quota)
    if not timeline.place_now(demand, timeline.present()):
        return Reason(Code.RESOURCES, _shortage(timeline, job, demand))
    if not timeline.place_now(demand, timeline.vacancy(job, end)):
        usable = {name for piece, _ in demand for name in cluster.eligible(piece.where)}
        closures = [one for one in timeline.closures_against(job, NOW, end) if not one.nodes.isdisjoint(usable)]
        first = min(closures, key=lambda closure: closure.start)
        if first.start <= now:
            return Reason(Code.RESERVATION, f"waits for the end of {first.label}")
        begins = clock(first.start, now)
        return Reason(Code.RESERVATION, f"waits, because it could not finish before {first.label} begins at {begins}")
    for booking in promised:
        timeline.book(booking, cluster.rules.quotas_of(booking.job))
        if timeline.lacking(quotas, end) or not timeline.place_now(demand, timeline.vacancy(job, end)):
            text = f"waits, because it would delay job {booking.job.id}, which is due at {clock(booking.start, now)}"
            return Reason(Code.RESERVATION, text)
    return otherwise


def _missing_nodes(timeline: Timeline, demand: Demand) -> str:
    out = [
        f"{node.name} ({node.state}{': ' + node.full_reason if node.full_reason else ''})"
        for node in timeline.cluster.nodes.values()
        if node.state is not NodeState.UP and any(piece.where.allows(node) for piece, _ in demand)
    ]
    if not out:
        return "waits, because the nodes that it may use no longer meet its request; `cmalter` can change it"
    return f"waits for nodes that are out of service: {listed(out, 3)}"


def _shortage(timeline: Timeline, job: Job, demand: Demand) -> str:
    rooms = timeline.present().rooms
    supply = [timeline.supply(piece, rooms) for piece, _ in demand]
    piece, count = demand[0]
    if piece.packs:
        lacking = (count - sum(supply[0].values())) * piece.cpus
        single = Piece(piece.where, 1, packs=True)
        is_size = sum(timeline.supply(single, rooms).values()) >= job.request.processors
        features = qualities(piece.where) + (sizes(piece, "free ") if is_size else [])
        nodes = (" on nodes" if features else "") + having(features, piece.where)
        return f"waits for {counted(lacking, 'more processor')}{nodes}"
    wants = []
    for (piece, count), names in zip(demand, match([count for _, count in demand], supply), strict=True):
        if len(names) == count:
            continue
        hosts = [word for word in piece.where.words if word in timeline.cluster.nodes]
        if hosts:
            room = "all" if piece.exclusive else listed(sizes(piece, "free ")) or "a free processor"
            wants.append(f"{room} {'of' if piece.exclusive else 'on'} node {hosts[0]}")
        else:
            nodes = counted(count - len(names), "more idle node" if piece.exclusive else "more node")
            wants.append(nodes + having(qualities(piece.where) + sizes(piece, "free "), piece.where))
    return f"waits for {listed(wants, 3)}"
