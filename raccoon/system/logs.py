"""Both daemons' log: standard error, one line for each event."""

import logging
from typing import Any

from twisted.logger import STDLibLogObserver, globalLogBeginner

from raccoon.model.text import printable


class _OneLine(logging.Formatter):
    """Keeps users' text from forging a line of the log, or acting on its reader's terminal."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        return printable(super().formatMessage(record))


def start_logging(source: str) -> None:
    """`source` labels each line, and may be a field of the record, such as `%(threadName)s`."""
    handler = logging.StreamHandler()
    handler.setFormatter(_OneLine(f"%(asctime)s %(levelname)s [{source}] %(message)s"))
    logging.basicConfig(level=logging.INFO, handlers=[handler])
    # A full disk must not turn each line of the log into a traceback.
    logging.raiseExceptions = False
    logging.getLogger("twisted").setLevel(logging.WARNING)
    observer: Any = STDLibLogObserver()
    globalLogBeginner.beginLoggingTo([observer], redirectStandardIO=False)
