"""The shell for an interactive job, and for a script that names none."""

import contextlib
import os
import pwd


def login_shell() -> str:
    shell = os.environ.get("SHELL", "")
    with contextlib.suppress(KeyError):
        shell = shell or pwd.getpwuid(os.getuid()).pw_shell
    # A service account may not log in, but its scripts still have to run.
    return shell if shell and not shell.endswith(("/nologin", "/false")) else "/bin/sh"
