"""Ganglia XML. Names and text must already be safe: gmetad mangles even what is correctly escaped."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping

from lxml import etree

from raccoon.metrics.catalog import kind_of
from raccoon.metrics.host import Host

_PIECE_HOSTS = 40
# gmetad compares VERSION with "2.5" as text, and below that ignores TN.
_START = (
    '<?xml version="1.0" encoding="ISO-8859-1" standalone="yes"?>\n<GANGLIA_XML VERSION="3.7.2" SOURCE="raccoon">\n'
    '<CLUSTER NAME="%s" LOCALTIME="%d" OWNER="unspecified" LATLONG="unspecified" URL="unspecified">\n'
)
_HOST = '<HOST NAME="%s" IP="%s" REPORTED="%d" TN="%d" TMAX="%d" DMAX="0" LOCATION="unspecified" GMOND_STARTED="%d">\n'


def metric_elements(values: Mapping[str, float | str]) -> bytes:
    return (_template(tuple(values)) % tuple(values.values())).encode()


@functools.lru_cache(maxsize=256)
def _template(names: tuple[str, ...]) -> str:
    """Hosts with the same metrics share one, so a round only fills in numbers."""
    return "".join(map(_element, names))


@functools.lru_cache(maxsize=4096)
def _element(name: str) -> str:
    kind = kind_of(name)
    units = kind.units.replace("%", "%%")
    metric = etree.Element(
        "METRIC", NAME=name, VAL=kind.format, TYPE=kind.type, UNITS=units, TN="0", TMAX="60", DMAX="0", SLOPE=kind.slope
    )
    etree.SubElement(etree.SubElement(metric, "EXTRA_DATA"), "EXTRA_ELEMENT", NAME="GROUP", VAL=kind.group)
    return etree.tostring(metric, encoding="unicode") + "\n"


def document(
    cluster: str, hosts: Iterable[Host], more: Callable[[str], bytes], now: float, started_at: float, tmax: int
) -> Iterator[bytes]:
    """In pieces, so that it is never in memory twice. `more(name)` gives further elements for a host that is up."""
    parts = [(_START % (cluster, now)).encode()]
    for count, host in enumerate(hosts, 1):
        # gmetad takes a host for up while TN < 4 * TMAX, and the web pages for down once TN > 4 * TMAX.
        age = max(0, int(now - host.reported_at)) if host.reported_at else 0
        age = min(age, 4 * tmax - 1) if host.up else max(age, 4 * tmax + 1)
        head = _HOST % (host.name.lower(), host.address or "0.0.0.0", now - age, age, tmax, started_at)
        parts += (head.encode(), host.xml, more(host.name) if host.up else b"", b"</HOST>\n")
        if count % _PIECE_HOSTS == 0:
            yield b"".join(parts)
            parts.clear()
    yield b"".join(parts) + b"</CLUSTER>\n</GANGLIA_XML>\n"
