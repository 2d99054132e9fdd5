"""The shell for an interactive job, and for a script that names none."""

import contextlib
import os
import pwd


def allows_login(shell: str) -> bool:
    return not shell.endswith(("/nologin", "/false"))


def login_shell() -> str:
    shell = os.environ.get("SHELL", "")
    with contextlib.suppress(KeyError):
        shell = shell or pwd.getpwuid(os.getuid()).pw_shell
    # A service account may not log in, but its scripts still have to run.
    return shell if shell and allows_login(shell) else "/bin/sh"
