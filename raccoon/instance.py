"""Which instance a command talks to, and where that instance keeps its files."""

import os
from pathlib import Path
from typing import NamedTuple


class Instance(NamedTuple):
    kind: str  # "personal", "system", or "home" when RACCOON_HOME names any other folder
    home: Path
    settings_file: Path

    @property
    def serves_everyone(self) -> bool:
        """Asked by the daemon. Only root can run other users' jobs, and a personal instance never does."""
        return os.geteuid() == 0 and self.kind != "personal"

    @property
    def socket(self) -> Path:
        return self.home / "raccoon.sock"

    @property
    def lock_file(self) -> Path:
        """Locked by the daemon while it lives, and holding its pid."""
        return self.home / "daemon.lock"

    @property
    def up_marker(self) -> Path:
        """Exists from the daemon's start until `raccoon down`, so commands know that a missing daemon is due back."""
        return self.home / "up"

    @property
    def private(self) -> Path:
        """What only the daemon's own user may read."""
        return self.home / "state"

    @property
    def database(self) -> Path:
        return self.private / "raccoon.db"

    @property
    def spool(self) -> Path:
        return self.home / "spool"

    @property
    def logs(self) -> Path:
        return self.home / "logs"

    @property
    def layout_file(self) -> Path:
        """The local nodes that `raccoon up` was last asked for."""
        return self.home / "layout.json"

    @property
    def ports_file(self) -> Path:
        """The free ports that were picked, so that Maui and gmetad find them again."""
        return self.home / "ports.json"


SYSTEM = Instance("system", Path("/var/lib/raccoon"), Path("/etc/raccoon/raccoon.yaml"))


def personal() -> Instance:
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    config = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    return Instance("personal", Path(state, "raccoon").absolute(), Path(config, "raccoon", "raccoon.yaml").absolute())


def at(folder: str | os.PathLike[str]) -> Instance:
    """The instance whose home is this folder."""
    home = Path(os.path.abspath(os.path.expanduser(folder)))
    for known in (SYSTEM, personal()):
        if home == known.home:
            return known
    return Instance("home", home, home / "raccoon.yaml")


def selected(default: Instance | None = None) -> Instance:
    """RACCOON_HOME; else `default`; else the personal instance while it is up; else the system's."""
    if folder := os.environ.get("RACCOON_HOME"):
        return at(folder)
    if default is not None:
        return default
    own = personal()
    return own if os.path.exists(own.up_marker) else SYSTEM


def selected_even_if_down() -> Instance:
    """For commands that need no daemon: where there is no system instance, the personal one."""
    return selected(None if os.path.exists(SYSTEM.settings_file) or os.path.exists(SYSTEM.home) else personal())
