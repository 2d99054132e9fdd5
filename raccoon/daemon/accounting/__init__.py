"""Accounting records: stored with each job's own commit, copied to daily logs, and served to `raccoon acct`."""

from raccoon.daemon.accounting import pages
from raccoon.daemon.accounting.recorder import Recorder
from raccoon.daemon.core import Core


def install(core: Core) -> None:
    Recorder(core)
    pages.install(core)
