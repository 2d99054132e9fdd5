"""Settings for mail to users."""

import os
import re
import shutil
from typing import Annotated

from pydantic import Field

from raccoon.config.values import Address, FullPath, Seconds, Section, from_text
from raccoon.model.errors import RaccoonError

_DOMAIN = r"[A-Za-z0-9][A-Za-z0-9._-]{0,252}"
_SENDER = rf"\w[\w.+%=/-]{{0,63}}@{_DOMAIN}"


def _sender(text: str) -> str:
    if not re.fullmatch(rf"{_SENDER}|[\w .-]{{0,100}}<{_SENDER}>", text, re.ASCII):
        raise RaccoonError(f"{text[:80]!r} is not a mail address such as raccoon@lab.example")
    return text


def _domain(text: str) -> str:
    if not re.fullmatch(_DOMAIN, text.removeprefix("@")):
        raise RaccoonError(f"{text[:80]!r} is not a domain such as lab.example")
    return text.removeprefix("@")


class Mail(Section):
    enabled: bool = True
    """With false, no mail is written or sent."""
    smtp: Address | None = None
    """The SMTP server. Left out: the system's sendmail, if there is one."""
    sendmail: FullPath | None = None
    """The program that takes mail when `smtp` is left out. Left out: `sendmail` on the path or in `/usr/sbin`."""
    sender: Annotated[str, from_text(_sender)] | None = Field(default=None, alias="from")
    """The sender's address. Left out: `raccoon@` and this machine's name."""
    domain: Annotated[str, from_text(_domain)] | None = None
    """Completes an address that is only a user name. Left out: sendmail's choice, or this machine's name for SMTP."""
    give_up_after: Seconds = 30 * 86400
    """How long a message that cannot be delivered stays in the outbox."""

    def find_sendmail(self) -> str | None:
        # An ordinary user's path often lacks /usr/sbin.
        folders = os.environ.get("RACCOON_SENDMAIL_PATH", os.pathsep.join([*os.get_exec_path(), "/usr/sbin"]))
        return self.sendmail or shutil.which("sendmail", path=folders)
