"""Keeping a job's nodes in step with it. The reconciler calls each method as often as it likes, on the wiki thread.

Nothing here is stored: what the nodes should be told follows from the job, and they repeat what they have to say
whenever a link is made.
"""

import time
from collections.abc import Callable, Sequence

from raccoon.daemon.core import Core
from raccoon.daemon.ledger import Update
from raccoon.daemon.nodes import expiry, verdicts
from raccoon.daemon.nodes.job_files import files_for_node
from raccoon.daemon.nodes.job_spec import job_tag
from raccoon.daemon.nodes.link import Link
from raccoon.daemon.nodes.links import Links
from raccoon.model import transitions
from raccoon.model.job import Job, Share, Usage
from raccoon.model.lease import Phase, Report, Terms
from raccoon.model.reason import Code, Reason
from raccoon.model.states import ACTIVE, FINAL, WAITING, State
from raccoon.model.text import printable

MAX_REFUSALS = 5
_WAITS = "; it runs again once "


class _Part:
    """A job's lease with one node daemon."""

    def __init__(self, may_exist: bool) -> None:
        self.shares: list[Share] = []
        self.may_exist = may_exist
        self.sent: Terms | str | None = None  # on this connection
        self.report: Report | None = None

    @property
    def is_clean(self) -> bool:
        return not self.may_exist or (self.report is not None and self.report.phase == Phase.CLEAN)


class _Tenancy:
    def __init__(self, lease_id: str, folder: str) -> None:
        self.id, self.folder = lease_id, folder
        self.parts: dict[Link, _Part] = {}
        self.expires_at: float | None = None  # when even a node that is out of reach will have ended the job

    @property
    def reports(self) -> list[Report]:
        return [part.report for part in self.parts.values() if part.report is not None]


class Leases:
    def __init__(self, core: Core, on_progress: Callable[[str], None]) -> None:
        """`on_progress` takes the id of a job for which `prepare` or `release` has a new answer."""
        self._core, self._on_progress = core, on_progress
        self._links = Links(core, self._on_report, self._on_link_change)
        self._tenancies: dict[str, _Tenancy] = {}
        self._refusals: dict[str, int] = {}  # in a row, by job
        for job in core.ledger.active.values():
            self._tenancy(job, may_exist=True)
        core.ledger.after_commit.append(self._on_commit)
        core.inventory.on_powered_off.append(self._on_powered_off)

    def prepare(self, job: Job) -> bool:
        """Whether every node of a starting job is ready for it."""
        tenancy = self._tenancy(job)
        if refusal := self._refusal(job, tenancy):
            count = self._refusals.get(job.id, 0) + 1
            if count < MAX_REFUSALS:
                outcome, reason = State.QUEUED, f"its start was refused: {refusal}"
            else:
                outcome, reason = State.HELD, f"its start was refused {count} times, at last because {refusal}"
            self._core.ledger.put(
                transitions.stop(job, outcome, Reason(Code.START_REFUSED, printable(reason)), time.time()), "refused"
            )
            self._refusals[job.id] = count % MAX_REFUSALS
            return False
        for link, part in tenancy.parts.items():
            if link.is_up and part.sent is None:
                part.sent, part.may_exist = self._terms(job, tenancy, part), True
                files = {} if link.is_local else files_for_node(self._core, job, tenancy.id, link.name)
                link.send({"op": "grant", "terms": part.sent._asdict(), "files": files})
        return all(p.sent and p.report and p.report.phase == Phase.READY for p in tenancy.parts.values())

    def _refusal(self, job: Job, tenancy: _Tenancy) -> str:
        if gone := next((share.node for share in job.shares if share.node not in self._core.inventory.nodes), None):
            return f"{gone} is no longer in the settings"
        for link, part in tenancy.parts.items():
            if link.is_lost or (link.trouble and not link.is_local and not part.may_exist):
                return f"{part.shares[0].node} is down: {link.trouble}"
        return verdicts.refusal(tenancy.reports)

    def direct(self, job: Job) -> None:
        """Pass on a live job's suspension and time limit, and act on what its nodes have said."""
        tenancy = self._tenancy(job)
        for link, part in tenancy.parts.items():
            terms = self._terms(job, tenancy, part)
            if link.is_up and part.sent != terms:
                part.sent = terms
                link.send({"op": "amend", "terms": terms._asdict()})
        if job.state is not State.STARTING:
            self._refusals.pop(job.id, None)
        # A job on local nodes needs their daemon only for bpsh.
        if lost := next((link for link in tenancy.parts if link.is_lost and not link.is_local), None):
            reason = f"its node {lost.name} went down: {printable(lost.trouble)}"
            self._core.ledger.put(transitions.fault(job, State.FAILED, Reason(Code.NODE_DOWN, reason), time.time()))
        else:
            self._core.ledger.put(*verdicts.judge(job, tenancy.reports, self._core.inventory.has_claim, time.time()))

    def release(self, job: Job) -> Usage | None:
        """What a job in cleanup used on its nodes, once they are clean. One that is lost is cleaned on its return."""
        tenancy = self._tenancy(job)
        for link, part in tenancy.parts.items():
            if link.is_up and part.sent != Phase.CLEAN and not part.is_clean:
                part.sent = Phase.CLEAN
                link.send({"op": "release", "id": tenancy.id})
        unclean = [link for link, part in tenancy.parts.items() if not part.is_clean]
        if not all(link.is_lost or link.name in self._core.inventory.powered_off for link in unclean):
            return None
        judged = verdicts.judge_ended(job, tenancy.reports)
        if (lost := [link for link in unclean if not link.is_local]) and judged.outcome is State.FAILED:
            judged = verdicts.blame(judged, f"its node {lost[0].name} went down: {printable(lost[0].trouble)}")
        doubtful = [link for link in lost if link.name not in self._core.inventory.powered_off]
        # Without any wall time, its program never began.
        if doubtful and judged.outcome in WAITING and job.usage.wall_seconds and not self._has_expired(job, tenancy):
            self._free_all_but(judged, tenancy, doubtful)
            return None
        judged = (
            judged._replace(reason=judged.reason._replace(text=judged.reason.text.partition(_WAITS)[0]))
            if job.outcome in WAITING
            else judged
        )
        if judged != job:
            self._core.ledger.put(judged)
            return None
        return verdicts.usage(tenancy.reports)

    def _has_expired(self, job: Job, tenancy: _Tenancy) -> bool:
        if tenancy.expires_at is None:
            seconds = expiry.seconds_past_end(self._core, job)
            tenancy.expires_at = time.monotonic() + seconds
            self._core.wiki.later(seconds, self._on_progress, job.id)
        return time.monotonic() >= tenancy.expires_at

    def _free_all_but(self, job: Job, tenancy: _Tenancy, doubtful: Sequence[Link]) -> None:
        """An old copy may still be running there, so the job waits, but its other nodes need not."""
        freed = [link for link in tenancy.parts if link not in doubtful]
        used = verdicts.usage([report for link in freed if (report := tenancy.parts[link].report)])
        names = ", ".join(link.name for link in doubtful[:3])
        text = f"{job.reason.text.partition(_WAITS)[0]}{_WAITS}{names} is known to be clean, or its lease expires"
        self._core.ledger.put(
            job._replace(
                shares=tuple(share for link in doubtful for share in tenancy.parts[link].shares),
                usage=Usage(*(ours + theirs for ours, theirs in zip(job.usage, used, strict=True))),  # type: ignore[arg-type]
                reason=job.reason._replace(text=text),
            )
        )
        for link in freed:
            self._forget(tenancy, link)

    def _tenancy(self, job: Job, may_exist: bool = False) -> _Tenancy:
        if (tenancy := self._tenancies.get(job.id)) is None:
            attempt = self._core.spool.attempt(job)
            tenancy = self._tenancies[job.id] = _Tenancy(job_tag(job, attempt), attempt.folder)
            for share in job.shares:
                link = self._links.to(share.node)
                link.leases[tenancy.id] = job.id
                tenancy.parts.setdefault(link, _Part(may_exist)).shares.append(share)
        return tenancy

    def _terms(self, job: Job, tenancy: _Tenancy, part: _Part) -> Terms:
        return Terms(
            id=tenancy.id,
            job=job.id,
            user=job.owner.user,
            uid=job.owner.uid,
            cpus={share.node: job.cpus_held(share, self._core.inventory.nodes) for share in part.shares},
            memory_bytes=sum(share.memory_bytes for share in part.shares),
            cpu_seconds=job.request.cpu_seconds,
            seconds=expiry.term_seconds(self._core, job),
            grace_seconds=self._core.settings.kill_grace,
            suspended=job.state is State.SUSPENDED and job.outcome is None,
            folder=tenancy.folder,
            is_stopping=job.outcome is not None,
        )

    def _forget(self, tenancy: _Tenancy, link: Link) -> None:
        del tenancy.parts[link], link.leases[tenancy.id]
        link.send({"op": "forget", "id": tenancy.id})

    def _on_commit(self, updates: Sequence[Update]) -> None:
        for _, after, _ in updates:
            if after.state not in ACTIVE and (tenancy := self._tenancies.pop(after.id, None)):
                for link in list(tenancy.parts):
                    self._forget(tenancy, link)
            if after.state in FINAL:
                self._refusals.pop(after.id, None)

    def _on_report(self, link: Link, report: Report) -> None:
        if (job_id := link.leases.get(report.id)) is None:
            return
        part = self._tenancies[job_id].parts[link]
        if report.drain and not (part.report and part.report.drain):
            node, reason = report.drain
            failed = [share.node for share in part.shares if share.node == node]
            self._core.inventory.drain(failed, printable(reason), replace=False)
        part.report = report._replace(reason=printable(report.reason))
        self._on_progress(job_id)

    def _on_link_change(self, link: Link) -> None:
        for job_id in link.leases.values():
            self._tenancies[job_id].parts[link].sent = None
            self._on_progress(job_id)

    def _on_powered_off(self, names: Sequence[str]) -> None:
        for name in names:
            for job_id in self._links.to(name).leases.values():
                self._on_progress(job_id)
