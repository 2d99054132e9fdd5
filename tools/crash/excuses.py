"""Which faults may end a job. Pure functions of the faults' times.

A job may end for a cause outside it only if, while it was active, its shepherd was killed, or one of its own hosts was
rebooted or out of reach for about `node_timeout`. The master is one of its hosts only if its program starts there.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from tools.crash.evidence import Fault, Kind

# How long after a host's return the master may still not have reached it: TCP's back-off, a retry and a login.
RECONNECT_SECONDS = 2.5
_REBOOTS = (Kind.DISKLESS_NODE_REBOOT, Kind.DISK_NODE_REBOOT, Kind.MASTER_REBOOT)
_OUTAGES = (
    Kind.NODE_DAEMON,
    Kind.LOCAL_NODE_DAEMON,
    Kind.SHORT_NODE_PARTITION,
    Kind.LONG_NODE_PARTITION,
    Kind.SHORT_MASTER_PARTITION,
    Kind.LONG_MASTER_PARTITION,
)


class Span(NamedTuple):
    began_at: float
    ended_at: float

    def overlaps(self, other: "Span | Fault") -> bool:
        return self.began_at <= other.ended_at and other.began_at <= self.ended_at


class Excuses:
    def __init__(self, faults: Sequence[Fault], node_timeout_seconds: float) -> None:
        self._node_timeout_seconds = node_timeout_seconds
        self._shepherd_kills = [fault for fault in faults if fault.kind is Kind.SHEPHERD]
        self._absences: dict[str, list[Span]] = defaultdict(list)
        for host in {fault.host for fault in faults}:
            self._absences[host] = list(self._absences_of(host, faults))

    def cover(self, job_id: str, hosts: Collection[str], active: Span, has_begun: bool) -> bool:
        """Whether an attempt that was active on these hosts may have been ended by a fault."""
        for kill in self._shepherd_kills:
            # A shepherd that had no spool entry open may have been any job's on its host.
            is_its_own = job_id in kill.job_ids if kill.job_ids else kill.host in hosts
            if is_its_own and active.overlaps(kill):
                return True
        return self.was_a_host_absent(hosts, active, has_begun)

    def was_a_host_absent(self, hosts: Collection[str], active: Span, has_begun: bool = True) -> bool:
        # The master can give a job to a node that is back, before it has learnt that the node was away.
        unaware_seconds = RECONNECT_SECONDS if has_begun else RECONNECT_SECONDS + self._node_timeout_seconds
        widened = Span(active.began_at - unaware_seconds, active.ended_at)
        return any(widened.overlaps(absence) for host in hosts for absence in self._absences[host])

    def _absences_of(self, host: str, faults: Sequence[Fault]) -> Iterator[Span]:
        """Yield a host's reboots, and the times when it was out of reach for about `node_timeout` or longer."""
        own = [fault for fault in faults if fault.host == host]
        yield from (Span(fault.began_at, fault.ended_at) for fault in own if fault.kind in _REBOOTS)
        outages = [fault for fault in own if fault.kind in (*_OUTAGES, *_REBOOTS)]
        # A short partition of the master is too short to be told from a node's own outage, which it prolongs.
        outages += [fault for fault in faults if fault.kind is Kind.SHORT_MASTER_PARTITION and fault.host != host]
        for chain in _chains(outages):
            span = Span(chain[0].began_at, max(fault.ended_at for fault in chain))
            is_long = span.ended_at - span.began_at + RECONNECT_SECONDS >= self._node_timeout_seconds
            if is_long and any(fault.host == host for fault in chain):
                yield span


def _chains(outages: Sequence[Fault]) -> list[list[Fault]]:
    """Group outages that follow each other too closely for the master to have reached the host between them."""
    chains: list[list[Fault]] = []
    for outage in sorted(outages, key=lambda fault: fault.began_at):
        if chains and outage.began_at < max(fault.ended_at for fault in chains[-1]) + RECONNECT_SECONDS:
            chains[-1].append(outage)
        else:
            chains.append([outage])
    return chains
