"""Writing a report's rows as they come: as a table, as JSON or as CSV."""

import csv
import itertools
import json
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TextIO

from raccoon.accounting.records import format_fields
from raccoon.accounting.reports import GROUPINGS, TOTAL_KEYS, Row
from raccoon.model.text import printable
from raccoon.model.units import format_duration

_ROWS_MEASURED = 5_000
_FORMULA_STARTS = ("=", "+", "-", "@", "\uff1d", "\uff0b", "\uff0d", "\uff20")
_COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "processors": ("PROCS", str),
    "ended_at": ("ENDED", lambda moment: time.strftime("%Y-%m-%dT%H:%M", time.localtime(moment))),
    "wait_seconds": ("WAIT", format_duration),
    "elapsed_seconds": ("ELAPSED", format_duration),
    "mean_wait_seconds": ("MEAN-WAIT", format_duration),
    "max_wait_seconds": ("MAX-WAIT", format_duration),
    "processor_hours": ("PROC-HOURS", "{:.2f}".format),
    "cpu_hours": ("CPU-HOURS", "{:.2f}".format),
    "efficiency": ("EFFICIENCY", "{:.0%}".format),
    "fields": ("FIELDS", format_fields),
}
_SHOWN = {
    "record": ("time", "type", "id", "text", "fields"),
    "job": (
        *("id", "user", "queue", "state", "processors", "ended_at", "wait_seconds", "elapsed_seconds"),
        *("processor_hours", "efficiency", "name"),
    ),
    **{grouping: (grouping, *TOTAL_KEYS) for grouping in GROUPINGS},
}


def write_table(out: TextIO, by: str, rows: Iterable[Row]) -> None:
    """The first rows set the columns' widths, so that a long report need not be held in memory."""
    columns = [(key, *_COLUMNS.get(key, (key.upper(), str))) for key in _SHOWN[by]]
    cells = (
        ["-" if row[key] is None else printable(show(row[key])) or "-" for key, _, show in columns] for row in rows
    )
    first = [[heading for _, heading, _ in columns], *itertools.islice(cells, _ROWS_MEASURED)]
    *widths, _ = (max(map(len, column)) for column in zip(*first, strict=True))
    layout = "".join(f"{{:<{width}}}  " for width in widths) + "{}\n"
    out.writelines(layout.format(*row) for row in itertools.chain(first, cells))


def write_json(out: TextIO, by: str, rows: Iterable[Row], closing: Callable[[], Mapping[str, object]]) -> None:
    """`closing` gives the keys that are known only after the last row."""
    out.write(f'{{"version": 1, "by": "{by}", "{by}s": [')
    for number, row in enumerate(rows):
        out.write((",\n" if number else "\n") + json.dumps(row))
    out.write("\n], " + json.dumps(closing()).removeprefix("{") + "\n")


def write_csv(out: TextIO, keys: Sequence[str], rows: Iterable[Row]) -> None:
    writer = csv.writer(out, lineterminator="\n")
    writer.writerow(keys)
    writer.writerows(map(_spreadsheet_cell, row.values()) for row in rows)


def _spreadsheet_cell(value: object) -> object:
    if isinstance(value, dict):
        value = format_fields(value)
    if not isinstance(value, str):
        return value
    # Where the decimal mark is a comma, a spreadsheet starts a new cell at a semicolon.
    parts = printable(value).split(";")
    return ";".join(f"'{part}" if part.lstrip(' "').startswith(_FORMULA_STARTS) else part for part in parts)
