"""What every command shares: help and version, exit statuses, errors without tracebacks, and JSON."""

import argparse
import functools
import gc
import io
import json
import os
import signal
import sys
import types
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

from raccoon import __version__
from raccoon.model.errors import RaccoonError
from raccoon.model.text import TYPOGRAPHIC_DASHES, printable

if TYPE_CHECKING:
    from raccoon.client.connection import Connection

T = TypeVar("T")

REFUSED = 1
WRONG_USAGE = 2


def _help_width() -> int:
    return ((os.get_terminal_size(1).columns if os.isatty(1) else 0) or 80) - 2


class Parser(argparse.ArgumentParser):
    def __init__(self, prog: str, description: str, examples: Sequence[str], usage: str | None = None) -> None:
        super().__init__(
            prog=prog,
            usage=usage,
            description=description,
            epilog="examples:\n" + "\n".join(f"  {example}" for example in examples),
            # With a width, it has no need to import shutil.
            formatter_class=functools.partial(argparse.RawDescriptionHelpFormatter, width=_help_width()),
            # An abbreviation would stop working when a later release adds a flag.
            allow_abbrev=False,
        )
        self.add_argument("--version", action="version", version=f"%(prog)s {__version__}")

    def add_json(self) -> None:
        self.add_argument("--json", action="store_true", help="print JSON")

    def read(self, words: Sequence[str] | None = None) -> argparse.Namespace:
        words = list(sys.argv[1:] if words is None else words)
        self._words = words
        options = self.parse_args(words)
        # A pasted flag is otherwise taken for a positional word, such as the program's name.
        for action in self._get_positional_actions():
            value = getattr(options, action.dest)
            given = value if isinstance(value, list) else [value]
            self._refuse_dashes(given[:1] if action.nargs == argparse.REMAINDER else given)
        self._words = []
        return options

    def _refuse_dashes(self, words: Sequence[object]) -> None:
        for word in words:
            if isinstance(word, str) and word.startswith(tuple(TYPOGRAPHIC_DASHES)):
                flag = word.lstrip(TYPOGRAPHIC_DASHES + "-")
                plain = f"--{flag}" if f"--{flag.partition('=')[0]}" in self._option_string_actions else f"-{flag}"
                self._fail(f"{word} starts with a typographic dash, as pasted from a web page; retype it as {plain}")

    def error(self, message: str) -> NoReturn:
        self._refuse_dashes(getattr(self, "_words", ()))
        self._fail(message)

    def _fail(self, message: str) -> NoReturn:
        lines = "\n".join(map(printable, message.split("\n")))
        self.exit(WRONG_USAGE, f"{self.prog}: {lines}\nSee `{self.prog} -h` for examples.\n")


def typed(parse: Callable[[str], T]) -> Callable[[str], T]:
    """Make an argparse type from a parser that raises RaccoonError."""

    def convert(text: str) -> T:
        try:
            return parse(text)
        except RaccoonError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return convert


def positive(text: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 10 and int(text) > 0):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to 999,999,999")
    return int(text)


def connect() -> "Connection":
    """Importing the XML-RPC library is much of a command's time, so it is put off and kept short."""
    # It imports http.client, with the mail and TLS packages, for transports that no command uses.
    stand_in = types.ModuleType("http.client")
    sys.modules.setdefault(stand_in.__name__, stand_in)
    gc.disable()
    from raccoon import instance
    from raccoon.client.connection import Connection

    gc.freeze()
    gc.enable()
    if sys.modules[stand_in.__name__] is stand_in:
        del sys.modules[stand_in.__name__]
    return Connection(instance.selected())


def say(message: str) -> None:
    """Everything but results goes to standard error."""
    for line in message.split("\n"):
        print(f"{os.path.basename(sys.argv[0])}: {printable(line)}", file=sys.stderr)


def print_json(body: Mapping[str, Any]) -> None:
    print(json.dumps({"version": 1, **body}, indent=2 if sys.stdout.isatty() else None))


def run(command: Callable[[], int | None]) -> NoReturn:
    # Otherwise the collector walks everything that was imported, as the command runs and again as it exits.
    gc.freeze()
    # A closed standard stream's number would go to the next socket.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) < 3:
        setattr(sys, ("stdin", "stdout", "stderr")[descriptor], os.fdopen(descriptor, "w" if descriptor else "r"))
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = command() or 0
        sys.stdout.flush()
    except RaccoonError as error:
        say(str(error))
        status = REFUSED
    except KeyboardInterrupt:
        status = 128 + signal.SIGINT
    except BrokenPipeError:
        os._exit(128 + signal.SIGPIPE)
    except OSError as error:
        say(f"{error.filename}: {error.strerror}" if error.filename else str(error))
        status = REFUSED
    # What could not be written must not be tried again at exit, with a traceback.
    try:
        sys.stdout.flush()
    except OSError:
        os._exit(status)
    sys.exit(status)
