"""The dialect of Supermon's Linux 2.6 module, whose values get their names from the reply to `#`."""

import itertools
from collections.abc import Mapping, Sequence

from raccoon.metrics.replies import Categories
from raccoon.metrics.sexp import Garbage, Tree

Layout = Mapping[str, Sequence[str]]  # field names by category

_ESSENTIAL = ("cpuinfo", "time", "netinfo", "meminfo")
_MEMORY_FIELDS = {"totalram": "total", "freeram": "free", "sharedram": "shared", "bufferram": "buffer"}


class NeedsLayout(Garbage):
    """The source has to be asked for its description, for the first time or again."""


def is_positional(categories: Categories) -> bool:
    return any(len(category := categories.get(name, [])) > 1 and type(category[1]) is str for name in _ESSENTIAL)


def read_layout(description: Categories) -> Layout:
    return {
        name: [field for field in category[1:] if type(field) is str and not field.startswith("'")]
        for name, category in description.items()
    }


def with_field_names(categories: Categories, layout: Layout) -> Categories:
    """The same sample as the named-field dialect would give it."""
    named: Categories = {}
    for name, (_, *values) in categories.items():
        fields = layout.get(name, ())
        rows = _rows(name, values, len(fields))
        if fields and all(len(row) == len(fields) for row in rows):
            named[name] = [name, *map(list, zip(fields, *rows, strict=True))]
        elif name in _ESSENTIAL:
            raise NeedsLayout(f"its {name} values do not match its description")
    if "meminfo" in named:
        named["meminfo"] = [[_MEMORY_FIELDS.get(field[0], field[0]), *field[1:]] for field in named["meminfo"][1:]]
        named["meminfo"].insert(0, "meminfo")
    return named


def _rows(category: str, values: Tree, width: int) -> list[Tree]:
    if category == "netinfo":
        # A build option of the module puts lists of its own among the interfaces.
        rows = [row for row in values if len(row) == width]
        return rows or values
    if category != "cpuinfo" or width < 2:
        return [values]
    rows = [values[start : start + width] for start in range(0, len(values), width)]
    if len(values) % width == 0 and all(row[0] == str(number) for number, row in enumerate(rows)):
        return rows
    return _split_fused(values, width) or rows


def _split_fused(values: Tree, width: int) -> list[Tree]:
    """The module writes no space between one processor's last value and the next processor's number."""
    if len(values) % (width - 1) != 1 or any(type(value) is not str for value in values):
        return []
    rows = [["", *values[start : start + width - 1]] for start in range(1, len(values), width - 1)]
    for number, (row, _) in enumerate(itertools.pairwise(rows), 1):
        if not row[-1].endswith(str(number)):
            return []
        row[-1] = row[-1].removesuffix(str(number))
    return rows
