"""Mail to users about their jobs: written with the job's own commit, and delivered by a separate process."""

from raccoon.daemon.core import Core
from raccoon.daemon.mail.postmaster import Postmaster


def install(core: Core) -> None:
    Postmaster(core)
