"""What `raccoon check` says of Maui. It needs no daemon."""

import os
import socket
from collections.abc import Iterator
from pathlib import Path

from raccoon.config.schema import Settings
from raccoon.daemon.maui.peer import owner_of_peer
from raccoon.daemon.maui.setup import CLIENT_PORT, maui_uid
from raccoon.model.errors import RaccoonError
from raccoon.wiki import limits

# What Raccoon relies on, and what happens without it.
_NEEDED = {
    "DEFERTIME": ("0", "one refused start delays a job for an hour"),
    "QUEUETIMEWEIGHT": ("0", "Maui does not keep to Raccoon's order"),
    "DISKWEIGHT": ("1", "Maui does not keep to Raccoon's order"),
}


def findings(settings: Settings) -> Iterator[tuple[str, str]]:
    if settings.scheduler != "maui":
        return
    wiki = settings.wiki
    try:
        maui_uid(wiki.user)
    except RaccoonError as error:
        yield "error", str(error)
    if _kernel_names_peers():
        yield "ok", f"the Wiki socket serves only {wiki.user or 'the user who runs the daemon'}"
    else:
        yield "error", "the kernel does not say who owns a TCP connection, so Maui is refused; load module tcp_diag"
    if (count := sum(len(entry.names) for entry in settings.nodes)) > limits.NODES:
        yield "warning", f"Maui takes {limits.NODES:,} of the {count:,} nodes; the rest get no jobs"
    if wiki.maui_prefix and not os.access(Path(wiki.maui_prefix, "bin", "setres"), os.X_OK):
        yield (
            "error",
            f"wiki.maui_prefix: cannot run {wiki.maui_prefix}/bin/setres; name the folder Maui is installed in",
        )
    port = CLIENT_PORT
    if folder := wiki.maui_home or wiki.maui_prefix:
        path = Path(folder, "maui.cfg")
        try:
            values = _read_cfg(path)
        except OSError as error:
            if wiki.maui_home:
                yield "warning", f"wiki.maui_home: cannot read {path}: {error.strerror}"
        else:
            port = int(text) if (text := values.get("SERVERPORT", "")).isdecimal() else port
            for key, (wanted, otherwise) in _NEEDED.items():
                if key not in values or values[key].lstrip("0:") != wanted.lstrip("0"):
                    yield "warning", f"{path} lacks `{key} {wanted}`, so {otherwise}; see `raccoon config maui`"
    yield (
        "warning",
        f"whoever reaches Maui's ports {port} and {port + 1} can have it start, suspend or cancel any job. "
        "conf/maui-nftables.conf closes them to the network; users of this machine can still reach them",
    )


def _read_cfg(path: Path) -> dict[str, str]:
    lines = (line.partition("#")[0].split() for line in path.read_text("utf-8", "replace").splitlines())
    return {words[0]: words[1] for words in lines if len(words) > 1}


def _kernel_names_peers() -> bool:
    try:
        with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()) as client:
            return owner_of_peer(client.getsockname(), server.getsockname()) == os.geteuid()
    except OSError:
        return False
