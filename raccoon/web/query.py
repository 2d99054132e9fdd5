"""What a URL asks for. All pages lie side by side and link relatively, so a proxy may put them under any path."""

import re
from typing import NamedTuple
from urllib.parse import parse_qsl, urlencode

from raccoon.model.errors import Fault, RaccoonError

MAX_SEARCH_LENGTH = 200
SPANS = {"15m": 900, "1h": 3600, "4h": 14400, "12h": 43200, "1d": 86400, "3d": 259200, "14d": 1209600}
# The parameters of each page. Any other is ignored, so that it cannot defeat the sharing of pages.
_PARAMETERS = {
    "": (),
    "schedule": ("q", "span", "page"),
    "queue": ("q", "show", "page"),
    "nodes": ("q", "page"),
    "allocations": ("q", "page"),
    "job": ("id",),
    "node": ("name",),
    "metrics": (),
}
_CHOICES = {"span": tuple(SPANS), "show": ("running", "queued", "held", "finished")}


class Query(NamedTuple):
    view: str = ""
    q: str = ""
    show: str = ""
    span: str = ""
    page: int = 1
    id: str = ""
    name: str = ""

    @property
    def words(self) -> list[str]:
        return self.q.casefold().split()

    def link(self, **changes: str | int) -> str:
        """To this view with some parameters changed. It starts again at the first page."""
        values = self._asdict() | {"page": 1} | changes
        given = {key: values[key] for key in _PARAMETERS[self.view] if values[key] != self._field_defaults[key]}
        return self.view + (f"?{urlencode(given)}" if given else "")


def parse(view: str, text: str) -> Query:
    if view not in _PARAMETERS:
        raise RaccoonError("there is no such page", Fault.NOT_FOUND)
    given = {key: value.strip() for key, value in parse_qsl(text) if key in _PARAMETERS[view]}
    page = given.pop("page", "1")
    if not re.fullmatch("[1-9][0-9]{0,8}", page):
        raise RaccoonError("`page` must be a whole number, from 1")
    for key, value in given.items():
        if len(value) > MAX_SEARCH_LENGTH:
            raise RaccoonError(f"`{key}` is over the limit of {MAX_SEARCH_LENGTH} characters")
        if key in _CHOICES and value not in _CHOICES[key]:
            raise RaccoonError(f"`{key}` must be one of {', '.join(_CHOICES[key])}")
    return Query(view, page=int(page), **given)
