"""The forms of Slurm's `--begin`."""

import datetime
import re

from raccoon.model.errors import RaccoonError
from raccoon.model.start_time import local_moment
from raccoon.model.units import parse_seconds

_HOURS = {"midnight": 0, "elevenses": 11, "noon": 12, "fika": 15, "teatime": 16}
_FORM = re.compile(
    r"(?:(?P<word>today|tomorrow)|(?P<iso>[0-9]{4}-[0-9]{1,2}-[0-9]{1,2})"
    r"|(?P<month>[0-9]{2})[/.]?(?P<day>[0-9]{2})(?:[/.]?(?P<year>[0-9]{2}))?)?[-t ]?"
    rf"(?:(?P<named>{'|'.join(_HOURS)})|(?P<clock>[0-9]{{1,2}}(?::[0-9]{{2}}){{0,2}}) ?(?P<half>[ap]m)?)?"
)


def parse_begin(text: str, now: float) -> float:
    word = text.lower()
    if word == "now" or word.startswith("now+"):
        return now + parse_seconds(word[4:] or "0", bare_unit="s")
    match = _FORM.fullmatch(word)
    if match is None or not any(match.groups()) or ((match["clock"] or "").isdigit() and not match["half"]):
        raise RaccoonError(f"{text[:40]!r} is not a start time; write it as 16:00, now+1hour or 2025-06-15T16:00")
    hour, minute, second = map(int, f"{match['clock'] or _HOURS.get(match['named'], 0)}:0:0".split(":")[:3])
    if match["half"]:
        hour = hour % 12 + 12 * (match["half"] == "pm")
    today = datetime.datetime.fromtimestamp(now)
    if match["iso"]:
        date = tuple(map(int, match["iso"].split("-")))
    elif match["month"]:
        month, day = int(match["month"]), int(match["day"])
        is_past = (month, day) < (today.month, today.day)
        date = (2000 + int(match["year"]) if match["year"] else today.year + is_past, month, day)
    else:
        is_past = (hour, minute, second) <= (today.hour, today.minute, today.second)
        later = match["word"] == "tomorrow" if match["word"] else is_past
        date = (today + datetime.timedelta(days=later)).timetuple()[:3]
    return local_moment(text, *date, hour, minute, second)
