"""Starting and stopping the daemon: its folders, its lock, its features and its threads."""

import fcntl
import gc
import logging
import os

from raccoon import __version__
from raccoon.config.loading import load_settings
from raccoon.daemon import accounting, api, arrays, history, mail, maui, monitor, scheduling, web
from raccoon.daemon.core import Core
from raccoon.daemon.health import Health
from raccoon.daemon.jobs import reconcile
from raccoon.daemon.nodes import feature as nodes
from raccoon.daemon.nodes import resumption
from raccoon.daemon.site import feature as site
from raccoon.instance import Instance
from raccoon.model.errors import Fault, RaccoonError
from raccoon.system import open_files
from raccoon.system.logs import start_logging

_STOP_SECONDS = 5
log = logging.getLogger(__name__)


def serve(instance: Instance) -> None:
    """Run until told to stop. Running jobs are not affected by that."""
    start_logging("%(threadName)s")
    # What start-up makes lives for ever, so the collector need not walk it again and again.
    gc.disable()
    settings = load_settings(instance)
    from twisted.internet import reactor  # importing it installs it, which a refused start has no need of

    try:
        _prepare_home(instance)
        _lock(instance)
        core = Core(instance, settings, reactor)
        health = Health(core)
        _install_features(core, health)
        instance.up_marker.touch()
    except OSError as error:
        raise RaccoonError(
            f"cannot use {error.filename or instance.home}: {error.strerror}. "
            "`raccoon up` starts a personal instance, and RACCOON_HOME chooses another folder",
            Fault.STORAGE,
        ) from None
    _run(core, health)


def _install_features(core: Core, health: Health) -> None:
    reconciler = reconcile.install(core)
    nodes.install(core)
    arrays.install(core)
    watched = monitor.install(core)
    gate = scheduling.install(core)
    site.install(core, gate)
    resumption.install(core, gate)
    maui.install(core, gate)
    mail.install(core)
    accounting.install(core)
    history.install(core)
    web.install(core, gate, watched, health)
    api.install(core, gate, health, reconciler)


def _run(core: Core, health: Health) -> None:
    # Each node and each waiting client holds a descriptor.
    open_files.raise_limit()
    gc.freeze()
    gc.enable()
    # By default it runs every 700 objects, which is a third of the cost of taking in a large array.
    gc.set_threshold(50_000, 20, 20)
    for worker in core.workers:
        worker.thread.start()
    health.watch()
    log.info("Raccoon %s serves %s, with %d unfinished jobs", __version__, core.instance.home, len(core.ledger.jobs))
    core.reactor.run()
    for worker in core.workers:
        worker.stop(_STOP_SECONDS)
    log.info("stopped")


def _prepare_home(instance: Instance) -> None:
    instance.home.mkdir(parents=True, exist_ok=True)
    if instance.home.stat().st_uid != os.geteuid():
        raise RaccoonError(
            f"{instance.home} belongs to another user; run the daemon as that user, or use another folder"
        )
    # Other users have to reach the socket, and their jobs' files. A folder with other uses keeps its mode.
    own = (instance.settings_file, instance.logs, instance.layout_file)
    if all(entry in own or entry.suffix == ".lock" for entry in instance.home.iterdir()):
        instance.home.chmod(0o755 if instance.serves_everyone else 0o700)
    elif instance.serves_everyone and instance.home.stat().st_mode & 0o022:
        log.warning("whoever may write to %s can change the settings of a daemon that runs as root", instance.home)
    instance.private.mkdir(mode=0o700, exist_ok=True)
    instance.logs.mkdir(mode=0o700, exist_ok=True)


def _lock(instance: Instance) -> None:
    """Held until the process ends."""
    descriptor = os.open(instance.lock_file, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        pid = os.read(descriptor, 20).decode().strip()
        raise RaccoonError(
            f"a daemon (pid {pid}) is already running on {instance.home}; `raccoon down` stops it", Fault.WRONG_STATE
        ) from None
    # Padded, so that it replaces an earlier one without needing room on the disk.
    os.write(descriptor, b"%-19d\n" % os.getpid())
