"""Sending out couriers, and clearing the outbox by their receipts. Belongs to the wiki thread, and waits for none."""

import json
import logging
import os
import subprocess
import sys
import threading
import time
from collections.abc import Sequence

from raccoon.daemon.core import Core
from raccoon.daemon.courier.records import Order, Receipts, Report, Setback
from raccoon.daemon.ledger import Change, Update
from raccoon.daemon.mail.notices import write_notices
from raccoon.daemon.worker import Timer
from raccoon.store import outbox
from raccoon.store.database import transaction

# A courier is a new interpreter, so in a stream of short jobs each should carry many messages.
SHORTEST_PAUSE_SECONDS = 2.0
LONGEST_PAUSE_SECONDS = 900.0
_EXPIRY_CHECK_SECONDS = 3600
log = logging.getLogger(__name__)


def _pause(failing_seconds: float) -> float:
    return min(max(SHORTEST_PAUSE_SECONDS, failing_seconds / 4), LONGEST_PAUSE_SECONDS)


class Postmaster:
    def __init__(self, core: Core) -> None:
        self._core, self._db = core, core.ledger.db
        self._receipts_folder = core.instance.private / "mail-receipts"
        self._receipts = Receipts(self._receipts_folder)
        self._order: Order | None = None  # None while there is no mailer
        self._busy = False  # a courier is out, or the pause after one lasts
        self._timer: Timer | None = None
        self._outage = ""
        self._outage_began = 0.0
        self._configure()
        core.ledger.before_commit.append(self._write)
        core.ledger.after_commit.append(lambda _: self._wake())
        core.on_reload.append(self._on_reload)
        core.wiki.post(self._wake)
        core.wiki.every(_EXPIRY_CHECK_SECONDS, self._expire)

    def _configure(self) -> None:
        mail, instance = self._core.settings.mail, self._core.instance
        sendmail = "" if mail.smtp else mail.find_sendmail() or ""
        files = str(instance.database), str(self._receipts_folder)
        order = Order(os.getpid(), *files, mail.smtp, sendmail, mail.sender, mail.domain)
        self._order = order if mail.enabled and (mail.smtp or sendmail) else None

    def _on_reload(self) -> None:
        self._configure()
        self._core.wiki.post(self._retry_everything)

    def _retry_everything(self) -> None:
        self._expire()
        with transaction(self._db):
            outbox.make_all_due(self._db)
        courier_is_out = self._busy and self._timer is None
        if not courier_is_out:
            self._end_pause()

    def _expire(self) -> None:
        with transaction(self._db):
            count = outbox.remove_older(self._db, time.time() - self._core.settings.mail.give_up_after)
        if count:
            log.warning("gave up on %d messages that were older than mail.give_up_after", count)

    def _write(self, change: Change, updates: Sequence[Update]) -> None:
        if self._order is not None:
            write_notices(self._core.settings.cluster, change, updates)

    def _wake(self) -> None:
        if self._busy or self._order is None or (due_at := outbox.next_due_at(self._db)) is None:
            return
        if (wait := due_at - time.time()) <= 0:
            self._set_timer(None)
            threading.Thread(target=self._run_courier, args=[self._order], name="mail", daemon=True).start()
            self._busy = True
        elif self._timer is None:
            self._set_timer(min(wait, LONGEST_PAUSE_SECONDS))

    def _set_timer(self, seconds: float | None) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer = None if seconds is None else self._core.wiki.later(seconds, self._end_pause)

    def _end_pause(self) -> None:
        self._set_timer(None)
        self._busy = False
        self._wake()

    def _run_courier(self, order: Order) -> None:
        """On a thread of its own, which lasts as long as the courier."""
        try:
            courier = subprocess.run(
                [sys.executable, "-P", "-m", "raccoon.daemon.courier", json.dumps(order)],
                env=os.environ | {"RACCOON_HOME": str(self._core.instance.home)},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                cwd="/",
                start_new_session=True,
                check=True,
            )
            outage, setbacks = json.loads(courier.stdout)
            report = Report(outage, list(map(Setback._make, setbacks)))
        except subprocess.CalledProcessError as error:
            report = Report(f"the courier ended with status {error.returncode}", [])
        except (OSError, ValueError) as error:
            report = Report(f"cannot run the courier: {error}", [])
        self._core.wiki.post(self._collect, order, report)

    def _collect(self, order: Order, report: Report) -> None:
        delivered, now = self._receipts.tokens(), time.time()
        with transaction(self._db):
            outbox.remove(self._db, delivered)
            for setback in report.setbacks:
                due_at = None if setback.final else now + _pause(now - setback.queued_at)
                if order != self._order:
                    due_at = 0  # it was refused under settings that have since changed
                outbox.postpone(self._db, setback.token, due_at, f"{setback.recipient}: {setback.trouble}")
        self._receipts.remove(delivered)
        if report.setbacks:
            first = report.setbacks[0]
            log.warning(
                "mail to %s stays in the outbox (%d such): %s", first.recipient, len(report.setbacks), first.trouble
            )
        self._note_outage(report.outage)
        self._set_timer(_pause(time.monotonic() - self._outage_began if report.outage else 0))

    def _note_outage(self, outage: str) -> None:
        if outage and not self._outage:
            self._outage_began = time.monotonic()
        if outage and outage != self._outage:
            log.warning("mail waits in the outbox, and will be tried again: %s", outage)
        elif self._outage and not outage:
            log.info("mail is being delivered again")
        self._outage = outage
