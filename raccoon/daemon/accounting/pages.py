"""The method that gives `raccoon acct` the history, which users cannot read for themselves. Internal.

It runs on the xmlrpc thread, and a page takes a few milliseconds. It holds nothing that `cmstat` does not show to all.
"""

import json
from typing import Annotated

from pydantic import Field, FiniteFloat

from raccoon.accounting.records import type_of
from raccoon.daemon.core import Core
from raccoon.daemon.methods import Caller
from raccoon.store import accounting

Serial = Annotated[int, Field(ge=0, lt=2**53)]


def install(core: Core) -> None:
    def accounting_page(
        caller: Caller, after: tuple[FiniteFloat, Serial], until: FiniteFloat, types: str | None = None
    ) -> str:
        """JSON: `rows`, each a line and its tasks; and `next`, which unless null is the `after` of the next page."""
        page = accounting.page_by_time(core.reader, after, until)
        rows = [(row.line, row.tasks) for row in page if types is None or type_of(row.line) in types]
        return json.dumps({"rows": rows, "next": (page[-1].at, page[-1].serial) if page else None})

    core.methods.add("accounting_page", accounting_page)
