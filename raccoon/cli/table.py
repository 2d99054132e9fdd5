"""Plain tables: fitted to a terminal, and whole when piped."""

import sys
import time
from collections.abc import Iterable, Sequence
from typing import TextIO

from raccoon.model.text import printable

_GAP = "  "
_NARROWEST = 8


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]], shrink: Sequence[str] = ()) -> None:
    """On a terminal that is too narrow, the widest of the columns named in `shrink` give way."""
    cells = [list(headings), *map(_cells, rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    if sys.stdout.isatty() and shrink:
        import shutil  # slow to import, and of no use to a pipe

        flexible = [headings.index(heading) for heading in shrink]
        for _ in range(sum(widths) + len(_GAP) * (len(widths) - 1) - shutil.get_terminal_size().columns):
            widest = max(flexible, key=widths.__getitem__)
            widths[widest] -= widths[widest] > _NARROWEST
        cells = [[_cut(cell, width) for cell, width in zip(row, widths, strict=True)] for row in cells]
    layout = _GAP.join([*(f"%-{width}s" for width in widths[:-1]), "%s"])
    print("\n".join([layout % tuple(row) for row in cells]))


def _cells(row: Sequence[object]) -> list[str]:
    cells = ["-" if cell is None or cell == "" else str(cell) for cell in row]
    return cells if "".join(cells).isprintable() else list(map(printable, cells))


def _cut(cell: str, width: int) -> str:
    return cell if len(cell) <= width else cell[: width - 1] + "~"


def print_fields(fields: Iterable[tuple[str, object]], file: TextIO | None = None) -> None:
    """Labelled lines, less those with nothing to say."""
    shown = [(label, printable(str(value))) for label, value in fields if value not in (None, "")]
    width = max((len(label) for label, _ in shown), default=0)
    print("\n".join(f"{label:<{width}}{_GAP}{value}" for label, value in shown), file=file)


def local_time(moment: float | None) -> str:
    return "" if moment is None else time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(moment))
