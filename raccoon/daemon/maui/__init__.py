"""Answering Maui on the Wiki socket."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from raccoon.daemon.core import Core
    from raccoon.daemon.scheduling.gate import Gate


def install(core: "Core", gate: "Gate") -> None:
    if core.settings.scheduler == "maui":
        # Imported here, so that commands can use `setup` and `checks` without loading Twisted.
        from raccoon.daemon.maui.service import Service

        Service(core, gate)
