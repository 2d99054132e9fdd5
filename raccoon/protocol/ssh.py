"""The ssh command lines that Raccoon runs. Everything else about a connection is left to OpenSSH's own settings."""

import os
import shlex
from collections.abc import Sequence

# What a remote program prints first, so that its output can be told from that of a shell's start-up files.
GREETING = b"\0raccoon 1\0\n"
# Where it is set, this host is not the master, and this is.
MASTER_VARIABLE = "RACCOON_MASTER"
# sshd sets it, to the addresses and ports of the connection.
CONNECTION_VARIABLE = "SSH_CONNECTION"
_SYSTEM_SETTINGS = "/etc/ssh/ssh_config"

OPTIONS = ("BatchMode=yes", "ConnectTimeout=10", "ForwardX11=no", "ClearAllForwardings=yes")


def module_line(python: str, module: str, *words: str, unset: Sequence[str] = ()) -> str:
    """A line for the remote shell. The variable marks the process as its instance's, whose home is the first word."""
    variables = [*(f"-u{name}" for name in unset), f"RACCOON_HOME={words[0]}"]
    return shlex.join(["exec", "env", *variables, python, "-I", "-m", module, *words])


def command(host: str, line: str, options: Sequence[str] = (), reads_user_settings: bool = True) -> list[str]:
    flags = [f"-o{option}" for option in (*options, *OPTIONS)]
    if not reads_user_settings:
        flags += ["-F", _SYSTEM_SETTINGS if os.path.exists(_SYSTEM_SETTINGS) else os.devnull]
    return ["ssh", "-T", "-enone", *flags, "--", host, line]


def complaint(stderr: bytes) -> str:
    """The last things that ssh or the remote shell said."""
    lines = stderr.decode("utf-8", "replace").strip().splitlines()
    return "; ".join(line.strip()[:200] for line in lines[-2:]) if lines else "the connection closed"
