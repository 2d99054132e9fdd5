"""The process that hands mail to SMTP or sendmail: `python -m raccoon.daemon.courier ORDER`.

It outlives a daemon that is killed, so a message that the mailer took always gets its receipt, and a message with a
receipt is never sent again. One courier works at a time. It only reads the database, and reports on standard output.
"""

import contextlib
import email.policy
import email.utils
import fcntl
import json
import os
import smtplib
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from email.header import Header
from email.mime.text import MIMEText
from pathlib import Path

from raccoon.daemon.courier.records import Order, Receipts, Report, Setback
from raccoon.model.errors import RaccoonError
from raccoon.store import database, outbox
from raccoon.store.outbox import Letter

BATCH = 200
GREETING_SECONDS = 30
# Giving up on a mailer that has already taken the text would send it twice, so this is long.
DELIVERY_SECONDS = 600
_LONGEST_LINE_BYTES = 998
_FINAL_STATUSES = (os.EX_DATAERR, os.EX_NOUSER, os.EX_NOHOST)

Send = Callable[[Letter], Setback | None]


def _address(letter: Letter, order: Order) -> str:
    domain = order.domain or (order.smtp and socket.gethostname())
    return letter.recipient if "@" in letter.recipient or not domain else f"{letter.recipient}@{domain}"


def _sender(order: Order) -> str:
    return order.sender or f"Raccoon <raccoon@{socket.gethostname()}>"


def compose(letter: Letter, order: Order, line_end: str) -> bytes:
    fits = letter.body.isascii() and max(map(len, letter.body.splitlines())) < _LONGEST_LINE_BYTES
    message = MIMEText(letter.body, "plain", "us-ascii" if fits else "utf-8")
    # Readers would decode a job's name that looks like an encoded word, unless it is itself encoded.
    plain = letter.subject.isascii() and "=?" not in letter.subject
    headers = {
        "From": _sender(order),
        "To": _address(letter, order),
        "Subject": letter.subject if plain else Header(letter.subject, "utf-8", header_name="Subject").encode(),
        "Date": email.utils.formatdate(letter.queued_at, localtime=True),
        "Message-ID": f"<{letter.token}@{socket.gethostname()}>",
        "Auto-Submitted": "auto-generated",
    }
    for name, value in headers.items():
        message[name] = value
    return message.as_bytes(policy=email.policy.compat32.clone(linesep=line_end, max_line_length=_LONGEST_LINE_BYTES))


@contextlib.contextmanager
def _smtp(order: Order, host: str, port: int) -> Iterator[Send]:
    server = smtplib.SMTP(local_hostname=socket.gethostname(), timeout=GREETING_SECONDS)

    def send(letter: Letter) -> Setback | None:
        if server.sock is None:
            server.ehlo_resp = server.helo_resp = None
            code, greeting = server.connect(host, port)
            if code != 220:
                raise smtplib.SMTPConnectError(code, greeting)
            server.ehlo_or_helo_if_needed()
        assert server.sock is not None
        server.sock.settimeout(DELIVERY_SECONDS)
        sender = email.utils.parseaddr(_sender(order))[1]
        try:
            server.sendmail(sender, [_address(letter, order)], compose(letter, order, "\r\n"))
        except smtplib.SMTPRecipientsRefused as error:
            [(code, text)] = error.recipients.values()
        except smtplib.SMTPDataError as error:
            code, text = error.smtp_code, os.fsencode(error.smtp_error)
        except smtplib.SMTPServerDisconnected as error:
            # Some servers hang up on one address, which must not keep the others waiting.
            return Setback.of(letter, str(error), final=False)
        else:
            return None
        return Setback.of(letter, f"{code} {text.decode(errors='replace')}", final=code >= 500)

    with contextlib.closing(server):
        yield send
        with contextlib.suppress(OSError):
            if server.sock is not None:
                server.sock.settimeout(GREETING_SECONDS)
                server.quit()


def _sendmail(order: Order) -> Send:
    def send(letter: Letter) -> Setback | None:
        envelope = ["-f", email.utils.parseaddr(order.sender)[1]] if order.sender else []
        command = [order.sendmail, "-oi", *envelope, "--", _address(letter, order)]
        # Not a pipe, which a delivery that goes on in the background would hold open.
        with tempfile.TemporaryFile() as output:
            text = compose(letter, order, "\n")
            try:
                status = subprocess.run(command, input=text, stdout=output, stderr=output, timeout=DELIVERY_SECONDS)
            except subprocess.TimeoutExpired:
                return Setback.of(letter, f"{order.sendmail} did not end in {DELIVERY_SECONDS} s", final=False)
            if status.returncode == 0:
                return None
            output.seek(0)
            said = output.read(500).decode(errors="replace").strip()
        trouble = f"{order.sendmail} ended with status {status.returncode}" + (f": {said}" if said else "")
        return Setback.of(letter, trouble, final=status.returncode in _FINAL_STATUSES)

    return send


def _deliver(order: Order, setbacks: list[Setback]) -> None:
    receipts = Receipts(Path(order.receipts))
    # Read before the outbox: the daemon removes a receipt only after its row, so none can be missed.
    delivered = receipts.tokens()
    with contextlib.closing(database.open_for_reading(Path(order.database))) as db:
        letters = [letter for letter in outbox.due(db, time.time(), BATCH) if letter.token not in delivered]
    with _smtp(order, *order.smtp) if order.smtp else contextlib.nullcontext(_sendmail(order)) as send:
        for letter in letters:
            if os.getppid() != order.daemon_pid:
                return
            receipts.prepare()
            if not letter.recipient.isascii():
                setbacks.append(Setback.of(letter, "the address is not ASCII; give one with -M", final=True))
            elif setback := send(letter):
                setbacks.append(setback)
            else:
                receipts.record(letter.token)


def run(order: Order) -> Report:
    setbacks: list[Setback] = []
    try:
        os.makedirs(order.receipts, 0o700, exist_ok=True)
        fcntl.flock(os.open(order.receipts, os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)
        _deliver(order, setbacks)
    except BlockingIOError:
        return Report("an earlier delivery is still in progress", setbacks)
    except (OSError, UnicodeError, RaccoonError) as error:
        mailer = "{}:{}".format(*order.smtp) if order.smtp else order.sendmail
        return Report(f"cannot deliver to {mailer}: {error}", setbacks)
    return Report("", setbacks)


if __name__ == "__main__":
    with contextlib.suppress(BrokenPipeError), open(sys.stdout.fileno(), "w", closefd=False) as pipe:
        json.dump(run(Order(*json.loads(sys.argv[1]))), pipe)
