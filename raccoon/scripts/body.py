"""The copy of a script that the job runs."""

import os.path
import re

_SRUN = re.compile(r"(?:^|[\s;&|(`\"'=])srun(?![\w./=-])")


def as_unix_text(content: bytes) -> str:
    """Without the byte order mark and the line ends that other systems' editors leave. Other bytes survive."""
    text = content.decode("utf-8-sig", "surrogateescape")
    if "\0" in text:
        return text  # an archive is appended, which must not be touched
    return text.replace("\r\n", "\n") if "\n" in text else text.replace("\r", "\n")


def interpreter_of(text: str) -> str:
    match = re.match(r"#![ \t]*(\S+)", text)
    return match[1] if match else ""


def with_interpreter(text: str, named_shell: str, login_shell: str, shell_wins: bool) -> str:
    """A `#!` line stands, unless it is plain sh or `shell_wins`, and a directive names another shell."""
    first, _, rest = text.partition("\n")
    if own := interpreter_of(first):
        is_same = os.path.basename(named_shell) in map(os.path.basename, first[2:].split())
        if not named_shell or is_same or not (shell_wins or own == "/bin/sh"):
            return text
    shell = named_shell or login_shell
    line = f"#!{shell}" if "/" in shell else f"#!/usr/bin/env {shell}"
    # Taking a comment's place keeps the line numbers in the shell's errors true.
    return f"{line}\n{rest if first.startswith('#') or not first else text}"


def line_calling_srun(text: str) -> int | None:
    if "srun" not in text:
        return None
    lines = enumerate(text.split("\n"), 1)
    return next((number for number, line in lines if _SRUN.search(re.split(r"(?<!\S)#", line, maxsplit=1)[0])), None)
