"""A workstation's weekly hours, as the clock on its wall shows them.

When the clocks go back, a time that occurs twice means the first. When they go forward, a time that is skipped is
read as if they had not yet changed, so 02:30 means 03:30.
"""

import re
from collections.abc import Iterator
from datetime import datetime, time, timedelta
from zoneinfo import ZoneInfo

from raccoon.model.errors import RaccoonError
from raccoon.model.node_policy import Availability, Window

_DAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_DAY_MINUTES = 24 * 60
_CLOCK = r"([0-9]{1,2}):([0-5][0-9])"
_FORMS = "write it as `Mon-Fri 18:00-08:00`, `Sat-Sun` or `22:00-06:00`"
# Any longer than a week, so that every gap between windows is seen.
HORIZON_DAYS = 15


def parse_window(text: str) -> Window:
    plain = re.sub(" ?[-\u2013] ?", "-", " ".join(text.lower().split()))
    match = re.fullmatch(rf"([a-z][a-z, -]{{0,100}})?(?:{_CLOCK}-{_CLOCK})?", plain)
    if match is None or not plain:
        raise RaccoonError(f"cannot read the hours {text[:80]!r}; {_FORMS}")
    days = _parse_days(match[1], text) if match[1] else tuple(range(7))
    if match[2] is None:
        return Window(days, 0, _DAY_MINUTES)
    start, end = int(match[2]) * 60 + int(match[3]), int(match[4]) * 60 + int(match[5])
    if start >= _DAY_MINUTES or end > _DAY_MINUTES:
        raise RaccoonError(f"the hours {text!r} name a time past 24:00; {_FORMS}")
    if start == end:
        raise RaccoonError(f"the hours {text!r} start and end together; for whole days, name the days alone")
    return Window(days, start, end if end > start else end + _DAY_MINUTES)


def _parse_days(words: str, text: str) -> tuple[int, ...]:
    def day(word: str) -> int:
        for number, name in enumerate(_DAYS):
            if len(word) >= 3 and name.startswith(word):
                return number
        raise RaccoonError(f"{word!r} in the hours {text!r} is not a day; {_FORMS}")

    days: set[int] = set()
    for span in words.replace(",", " ").split():
        first, dash, last = span.partition("-")
        count = (day(last) - day(first)) % 7 + 1 if dash else 1
        days.update((day(first) + offset) % 7 for offset in range(count))
    return tuple(sorted(days))


def closed_spans(availability: Availability, now: float) -> Iterator[tuple[float, float]]:
    """The times outside the windows, in order, from the one that holds or follows `now`."""
    if not availability.windows:
        return
    zone = ZoneInfo(availability.timezone) if availability.timezone else None
    today = datetime.combine(datetime.fromtimestamp(now, zone).date(), time(), zone)
    midnights = [today + timedelta(days=offset) for offset in range(-8, HORIZON_DAYS)]
    spans = sorted(
        ((midnight + timedelta(minutes=start)).timestamp(), (midnight + timedelta(minutes=end)).timestamp())
        for midnight in midnights
        for days, start, end in availability.windows
        if midnight.weekday() in days
    )
    open_until = spans[0][1]
    for opens, closes in spans:
        if opens > max(open_until, now):
            yield open_until, opens
        open_until = max(open_until, closes)


def opens_at(availability: Availability, now: float) -> float | None:
    """When the next window opens, or None inside one."""
    span = next(closed_spans(availability, now), None)
    return span[1] if span is not None and span[0] <= now else None
