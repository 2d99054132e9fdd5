"""Start times as people type them, in local time.

A time that a clock change makes double means its first occurrence. One that a clock change skips is refused.
"""

import datetime
import re
import time

from raccoon.model.errors import RaccoonError
from raccoon.model.units import MAX_DURATION_SECONDS, format_duration, parse_seconds

_FORMS = "write it as 18:30, +2h, 2025-06-15T18:30 or [[[[CC]YY]MM]DD]hhmm[.SS]"
_DIGITS = re.compile(r"((?:[0-9]{2}){2,6})(?:\.([0-9]{2}))?")
_CLOCK = re.compile(r"([0-9]{1,2}):([0-9]{2})(?::([0-9]{2}))?")
_ISO = re.compile(r"[0-9]{4}-[0-9W][-0-9W]*(?:[T ][-+0-9:.,Z ]+)?|[0-9]{8}T[-+0-9:.,Z]+")


def parse_start_time(text: str, now: float) -> float:
    """Read any form that `-a` takes. The result may be in the past."""
    word = text.strip()
    if word.startswith("+"):
        moment = now + parse_seconds(word[1:])
    elif _DIGITS.fullmatch(word):
        moment = parse_pbs_time(word, now)
    elif clock := _CLOCK.fullmatch(word):
        hour, minute, second = (int(part or 0) for part in clock.groups())
        today = datetime.datetime.fromtimestamp(now)
        date = today + datetime.timedelta(days=(hour, minute, second) <= (today.hour, today.minute, today.second))
        moment = local_moment(word, date.year, date.month, date.day, hour, minute, second)
    elif _ISO.fullmatch(word.upper()):
        moment = _iso(word)
    else:
        raise RaccoonError(f"{text[:40]!r} is not a start time; {_FORMS}")
    if moment - now > MAX_DURATION_SECONDS:
        raise RaccoonError(f"the start time {word!r} is more than {format_duration(MAX_DURATION_SECONDS)} away")
    return moment


def parse_pbs_time(text: str, now: float) -> float:
    """`[[[[CC]YY]MM]DD]hhmm[.SS]`. If the largest field given is behind the present, the next one up moves on."""
    fields, second = _pairs(text, 4, "[[[[CC]YY]MM]DD]hhmm[.SS]")
    today = datetime.datetime.fromtimestamp(now)
    *date, hour, minute = fields
    if not date:
        day = today + datetime.timedelta(days=(hour, minute) <= (today.hour, today.minute))
        date = [day.year, day.month, day.day]
    elif len(date) == 1:
        year, month = divmod(today.year * 12 + today.month - 1 + (date[0] < today.day), 12)
        date = [year, month + 1, *date]
    elif len(date) == 2:
        date = [today.year + (date[0] < today.month), *date]
    else:
        date = _with_century(date, last_of_this_century=68)
    return local_moment(text, *date, hour, minute, second)


def parse_grid_engine_time(text: str, now: float) -> float:
    """`[[CC]YY]MMDDhhmm[.SS]`. Without a year it is this year, even if that is past."""
    fields, second = _pairs(text, 8, "[[CC]YY]MMDDhhmm[.SS]")
    *date, hour, minute = fields
    date = [time.localtime(now).tm_year, *date] if len(date) == 2 else _with_century(date, last_of_this_century=69)
    return local_moment(text, *date, hour, minute, second)


def _pairs(text: str, least_digits: int, form: str) -> tuple[list[int], int]:
    match = _DIGITS.fullmatch(text)
    if match is None or len(match[1]) < least_digits:
        raise RaccoonError(f"{text[:40]!r} is not a start time; write it as {form}")
    return [int(pair) for pair in re.findall("..", match[1])], int(match[2] or 0)


def _with_century(date: list[int], last_of_this_century: int) -> list[int]:
    *century, year, month, day = date
    return [year + 100 * (century[0] if century else 19 + (year <= last_of_this_century)), month, day]


def _iso(text: str) -> float:
    try:
        parsed = datetime.datetime.fromisoformat(text.upper())
    except ValueError:
        raise RaccoonError(f"{text[:40]!r} is not a real date and time; {_FORMS}") from None
    if parsed.tzinfo:
        return max(1.0, parsed.timestamp())
    return local_moment(text, *parsed.timetuple()[:6]) + parsed.microsecond / 1e6


def local_moment(text: str, *fields: int) -> float:
    """The Unix time of a local year, month, day, hour, minute and second. `text` is how the user wrote it."""
    year, month, day, hour, minute, second = fields
    try:
        wanted = datetime.datetime(year, month, day, hour, minute, second)
        if year < 1971:
            raise ValueError(f"the year {year} is long past")
        moment = wanted.timestamp()
    except (ValueError, OverflowError) as error:
        raise RaccoonError(f"{text[:40]!r} is not a real date and time: {error}") from None
    if (shown := datetime.datetime.fromtimestamp(moment)) != wanted:
        raise RaccoonError(
            f"{wanted:%Y-%m-%d %H:%M} does not exist here, because the clocks skip it; try {shown:%Y-%m-%dT%H:%M}"
        )
    return moment


def describe_start_time(moment: float, now: float) -> str:
    """The time as understood, for the user to check."""
    local = datetime.datetime.fromtimestamp(moment)
    text = time.strftime("%a %Y-%m-%d %H:%M:%S %Z", time.localtime(moment))
    if local.replace(fold=1 - local.fold).timestamp() != local.timestamp():
        text += f" (the {'second' if local.fold else 'first'} of the two times that the clocks show this)"
    if moment <= now:
        return f"{text}, which is in the past"
    return f"{text}, in {format_duration(moment - now)}"
