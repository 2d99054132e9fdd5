"""Settings for mail to users."""

from pydantic import Field

from raccoon.config.values import Address, Section


class Mail(Section):
    smtp: Address | None = None
    """The SMTP server. Left out: the system's sendmail, if there is one."""
    sender: str | None = Field(default=None, alias="from")
    """The sender's address."""
