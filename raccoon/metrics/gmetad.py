"""The configuration of a gmetad that polls Raccoon."""

import math

_LOOPBACK_FOR = {"0.0.0.0": "127.0.0.1", "[::]": "127.0.0.1"}


def render_gmetad_conf(cluster: str, endpoint: str, interval_seconds: float) -> str:
    host, _, port = endpoint.rpartition(":")
    return f"""\
# gmetad settings for Raccoon. `raccoon config gmetad` prints them for your instance.

# The cluster's name, the seconds between polls (supermon.interval), and Raccoon's ganglia.listen.
data_source "{cluster}" {math.ceil(interval_seconds)} {_LOOPBACK_FOR.get(host, host)}:{port}

# gmetad listens on every interface (ports 8651 and 8652), and answers only these hosts.
trusted_hosts 127.0.0.1

# The account that Debian's package makes, which owns /var/lib/ganglia/rrds.
setuid_username "ganglia"
"""
