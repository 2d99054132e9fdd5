"""Values that several systems write in the same way."""

import math
import re
from collections.abc import Mapping

from raccoon.model.errors import RaccoonError
from raccoon.model.job_lists import parse_array
from raccoon.model.request import MAIL_EVENTS
from raccoon.model.units import MAX_DURATION_SECONDS, MAX_SIZE_BYTES, format_duration, format_size
from raccoon.scripts.step import Step

PROPERTY = re.compile(r"[A-Za-z][A-Za-z0-9._-]*")
_NUMBER = r"[0-9]{1,18}(?:\.[0-9]{0,9})?"
_ADDRESS = re.compile(r"\w[\w.+%='/-]*(@[\w.-]+)?", re.ASCII)
_UNITS = "bkmgtpe"


def is_number(text: str) -> bool:
    return re.fullmatch("[0-9]{1,9}", text) is not None


def count(text: str, least: int = 1) -> int:
    if not is_number(text) or int(text) < least:
        raise RaccoonError(f"{text[:40]!r} is not a whole number from {least} to 999,999,999{_variable_hint(text)}")
    return int(text)


def least_of_range(step: Step, text: str, separator: str) -> int:
    """A job has a fixed size here, so `4-16` is 4."""
    first, is_range, last = map(str.strip, text.partition(separator))
    # Grid Engine takes the ends in either order, and either may be left out.
    ends = {count(first or "1"), count(last or first)} if is_range else {count(text)}
    number = min(ends)
    if len(ends) > 1 or (is_range and not last):
        step.reading.warn(f"of the range {text} the job gets {number}")
    return number


def clock(text: str, units: tuple[int, ...], form: str) -> int:
    """Numbers joined by colons. `units` are the seconds in each, and the first ones may be left out."""
    parts = text.split(":")
    if len(parts) > len(units) or not all(map(is_number, parts[:-1])) or not re.fullmatch(_NUMBER, parts[-1]):
        raise RaccoonError(f"{text[:40]!r} is not a length of time; write it as {form}{_variable_hint(text)}")
    return bounded_seconds(sum(float(part) * unit for part, unit in zip(parts[::-1], units[::-1], strict=False)))


def bounded_seconds(seconds: float) -> int:
    if seconds > MAX_DURATION_SECONDS:
        raise RaccoonError(f"the time is over the limit of {format_duration(MAX_DURATION_SECONDS)}")
    return math.floor(seconds + 0.5)


def size_bytes(text: str, bare_unit: str, base: int = 1024) -> int:
    """`4gb`, `4G`, `4 GiB`, or `4gw` in words of eight bytes. A bare number is in `bare_unit`."""
    match = re.fullmatch(rf"({_NUMBER}) ?([kmgtpe]?)(i?b|w)?", text.lower())
    if match is None:
        raise RaccoonError(f"{text[:40]!r} is not a size; write it as 512M or 4G{_variable_hint(text)}")
    number, prefix, suffix = match.groups()
    unit = base ** _UNITS.index(prefix or ("b" if suffix else bare_unit)) * (8 if suffix == "w" else 1)
    if (size := math.ceil(float(number) * unit)) > MAX_SIZE_BYTES:
        raise RaccoonError(f"the size {text[:40]!r} is over the limit of {format_size(MAX_SIZE_BYTES)}")
    return int(size)


def _variable_hint(text: str) -> str:
    return " (variables are not expanded in directives; use a flag of cmsubmit)" if "$" in text else ""


def yes(text: str) -> bool:
    if text.lower() not in ("y", "yes", "true", "n", "no", "false"):
        raise RaccoonError(f"{text[:40]!r} is neither y nor n")
    return text.lower()[0] in "yt"


def set_array(step: Step, text: str) -> None:
    step.set("array", parse_array(text)._asdict())


def set_mail_events(step: Step, events: list[str]) -> None:
    step.set("mail_events", [event for event in MAIL_EVENTS if event in events])


def set_mail_letters(step: Step, letters: str, meanings: Mapping[str, str]) -> None:
    """A letter whose meaning is empty adds no event."""
    if not letters or set(letters) - set(meanings):
        raise RaccoonError(f"{letters[:40]!r} is not a set of mail events; use the letters {', '.join(meanings)}")
    set_mail_events(step, [meanings[letter] for letter in letters])


def set_mail_to(step: Step, text: str) -> None:
    addresses = text.replace(",", " ").split()
    if 0 < len(addresses) <= 10 and all(map(_ADDRESS.fullmatch, addresses)):
        step.set("mail_to", ",".join(addresses))
    else:
        step.reading.warn(f"{text[:80]!r} is not a mail address, so mail goes to your user name")


def comma_list(text: str) -> list[str]:
    """Quotes keep a comma within an item."""
    items = re.findall(r"""(?:"[^"]*"|'[^']*'|[^,])+""", text)
    return [re.sub(r"""(?<==)(["'])(.*)\1$""", r"\2", item.strip(), flags=re.DOTALL) for item in items if item.strip()]


def export_list(step: Step, text: str) -> None:
    for entry in comma_list(text):
        step.export(entry)


def set_site_resource(step: Step, name: str, value: str) -> None:
    """A resource that the system's manual leaves to each site."""
    if name.lower() in ("gpu", "gpus", "ngpus") and (is_number(value) or value.lower() in ("", "true")):
        step.resize().gpus = int(value) if is_number(value) else 1, "job"
    elif PROPERTY.fullmatch(name) and is_number(value) and int(value):
        step.count_resource(name, int(value))
    else:
        step.reading.ignore(f"the resource {name}={value}" if value else f"the resource {name}")
