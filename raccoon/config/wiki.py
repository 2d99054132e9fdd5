"""Settings for the socket that Maui connects to."""

import ipaddress
import re
from typing import Annotated

from pydantic import AfterValidator

from raccoon.config.values import Address, FullPath, HostPort, Section, from_text


def parse_key(text: str) -> int:
    """As Maui reads it: a C integer, modulo 2^32, and whatever follows is ignored."""
    match = re.match(r"\s*([+-]?)(?:0[xX]([0-9a-fA-F]{1,16})|(0[0-7]{0,22})|([0-9]{1,19}))", text)
    if match is None:
        return 0
    sign, hexadecimal, octal, decimal = match.groups()
    number = int(hexadecimal, 16) if hexadecimal else int(octal, 8) if octal else int(decimal)
    return (-number if sign == "-" else number) % 2**32


def _loopback(address: HostPort) -> HostPort:
    host = "127.0.0.1" if address.host == "localhost" else address.host
    if not re.fullmatch(r"[0-9.]+", host) or not ipaddress.IPv4Address(host).is_loopback:
        raise ValueError(f"Maui must run on this machine and speaks only IPv4; write 127.0.0.1:{address.port}")
    return HostPort(host, address.port)


class Wiki(Section):
    listen: Annotated[Address, AfterValidator(_loopback)] = HostPort("127.0.0.1", 7321)
    """A loopback address. It is open only under `scheduler: maui`. Port 0 picks a free one, which is kept."""
    key: Annotated[int, from_text(parse_key)] | None = None
    """The checksum key that is compiled into Maui. Left out: whichever key Maui's requests are sealed with."""
    user: str | None = None
    """The account that Maui runs as; no other may use the socket. Left out: the daemon's own."""
    maui_prefix: FullPath | None = None
    """The folder that holds Maui's `bin/`. Only `cmsubmit -R y` needs it."""
    maui_home: FullPath | None = None
    """The folder that holds `maui.cfg`. Left out: the one that is compiled into Maui's commands."""
