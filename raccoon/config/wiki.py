"""Settings for the socket that Maui connects to."""

from raccoon.config.values import Address, HostPort, Section


class Wiki(Section):
    listen: Address = HostPort("127.0.0.1", 7321)
    """A loopback address. It is open only under `scheduler: maui`."""
