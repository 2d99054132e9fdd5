"""The methods that reload and stop the daemon."""

import logging
import os
import signal
from concurrent.futures import Future

from raccoon.config.loading import load_settings
from raccoon.config.schema import Settings
from raccoon.daemon.api.cancel import cancel_jobs
from raccoon.daemon.core import Core
from raccoon.daemon.methods import Caller
from raccoon.model.errors import RaccoonError
from raccoon.model.reason import Code, Reason

log = logging.getLogger(__name__)


def _needing_restart(old: Settings, new: Settings) -> list[str]:
    """Ports and the choice of scheduler are taken up only at start."""
    keys = ["scheduler"] if old.scheduler != new.scheduler else []
    sections = ((name, section) for name, section in old if hasattr(section, "listen"))
    return keys + [f"{name}.listen" for name, section in sections if section.listen != getattr(new, name).listen]


class Admin:
    def __init__(self, core: Core) -> None:
        self._core = core
        self._at_start = core.settings

    def reload(self, caller: Caller) -> Future[list[str]]:
        """Returns the changed keys that wait for a restart. Bad settings are refused, and the old ones stay."""
        caller.require_admin("reload the settings")
        return self._core.wiki.call(self._apply, load_settings(self._core.instance))

    def reload_on_signal(self) -> None:
        try:
            self._core.wiki.post(self._apply, load_settings(self._core.instance))
        except RaccoonError as error:
            log.error("the old settings stay: %s", error)

    def _apply(self, settings: Settings) -> list[str]:
        self._core.settings = settings.model_copy(update={"scheduler": self._at_start.scheduler})
        for listener in self._core.on_reload:
            listener()
        self._core.rules.changed()
        log.info("settings reloaded")
        return _needing_restart(self._at_start, settings)

    def cancel_all(self, caller: Caller) -> Future[int]:
        """Returns how many jobs have yet to end."""
        caller.require_admin("cancel every job")

        def cancel() -> int:
            with self._core.ledger.change() as change:
                cancel_jobs(
                    change,
                    self._core.ledger.jobs.values(),
                    Reason(Code.CANCELLED, f"cancelled by {caller.user} at shutdown", caller.user),
                )
            return len(self._core.ledger.jobs)

        return self._core.wiki.call(cancel)

    def shutdown(self, caller: Caller) -> bool:
        caller.require_admin("stop the daemon")
        reactor = self._core.reactor
        try:
            self._core.instance.up_marker.unlink(missing_ok=True)
        except OSError as error:
            log.warning("cannot remove %s: %s", error.filename, error.strerror)
        # After a moment, in which the answer gets out.
        reactor.callFromThread(reactor.callLater, 0.05, signal.raise_signal, signal.SIGTERM)
        return True


def install(core: Core) -> None:
    admin = Admin(core)
    core.methods.add("reload", admin.reload)
    core.methods.add("cancel_all", admin.cancel_all)
    core.methods.add("shutdown", admin.shutdown)
    signal.signal(signal.SIGHUP, lambda *_: core.xmlrpc.post(admin.reload_on_signal))
    # Set by `raccoon down --cancel` for a daemon that it had to start. No thread runs yet, so no job slips out.
    if os.environ.pop("RACCOON_CANCEL_AT_START", None):
        with core.ledger.change() as change:
            cancel_jobs(change, core.ledger.jobs.values(), Reason(Code.CANCELLED, "cancelled at shutdown"))
