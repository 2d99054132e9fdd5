"""What a reader makes of a script: one step for each job, and what it has to tell the user."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from raccoon.model.errors import RaccoonError
from raccoon.scripts.size import Size

COMMAND_LINE = 0  # the line number of qsub's own flags
_SUSPECT_MEMORY_BYTES = 4 << 20


class Note(NamedTuple):
    line: int
    text: str


class Reading:
    """The surroundings in which a script is read, and the warnings and errors so far."""

    def __init__(
        self, path: str, now: float, environment: Mapping[str, str], qsub_flags: Sequence[tuple[str, str]] | None
    ) -> None:
        self.path, self.now, self.environment = path, now, environment
        self.qsub_flags = qsub_flags  # options and their values; None unless the command is qsub
        self.line = COMMAND_LINE
        self.warnings: list[Note] = []
        self.errors: list[Note] = []

    def warn(self, text: str, line: int | None = None) -> None:
        self.warnings.append(Note(self.line if line is None else line, text))

    def ignore(self, what: str, hint: str = "") -> None:
        self.warn(f"{what[:80]} has no meaning here, and is ignored{hint}")

    @contextlib.contextmanager
    def at(self, line: int, subject: str = "") -> Iterator[None]:
        """Note a refusal against this line and carry on, so that the user hears of every fault at once."""
        self.line = line
        try:
            yield
        except RaccoonError as error:
            self.errors.append(Note(line, f"{subject[:40]}: {error}" if subject else str(error)))


class _Memory(NamedTuple):
    rank: int
    option: str
    line: int
    doubt: str


class Step:
    """One job of a script. Output names, the queue and job ids stay as they were written."""

    def __init__(self, reading: Reading) -> None:
        self.reading = reading
        self.fields: dict[str, Any] = {}  # named as in the `submit` method
        self.stated: dict[str, Any] = {}  # what the script says, where the fields cannot say just that
        self.size = Size()
        self.lines: dict[str, int] = {}  # where a field or a counted resource was given
        self.variables: dict[str, str] = {}
        self.own_variables: list[str] = []  # the names that the script exports, unlike those derived from it
        self.shell = ""
        self.command: list[str] = []  # in place of the script
        self.arguments: list[str] = []
        self.name = ""  # of a LoadLeveler step
        self.macros: dict[str, str] = {}  # LoadLeveler's $(...)
        self.task_separator = "."  # before an array index in an output name
        self.waits = False
        self._memory: _Memory | None = None

    def set(self, key: str, value: object) -> None:
        self.fields[key] = value
        self.lines[key] = self.reading.line

    def set_limit(self, key: str, seconds: int) -> None:
        """Zero seconds stands for no limit."""
        self.fields.pop(key, None)
        if seconds:
            self.set(key, seconds)
        elif key == "wall_seconds":
            self.reading.warn("every job has a time limit here, so this one gets the queue's default; -t sets it")

    def ask_memory(self, option: str, size_bytes: int, scope: str, rank: int = 0, doubt: str = "") -> None:
        """A job has one memory limit. Of different options the lowest rank counts, and of equal ranks the last.

        `doubt` is a warning to give if this one counts. Of a whole job's memory, one processor leaves no doubt.
        """
        new, old = _Memory(rank, option, self.reading.line, doubt), self._memory
        if old is not None and old.option != option:
            loser, winner = (new, old) if old.rank < rank else (old, new)
            self.reading.warn(f"{loser.option} is ignored: a job has one memory limit, {winner.option}", loser.line)
            if loser is new:
                return
        self._memory = new
        self.fields |= {"memory_bytes": size_bytes, "memory_scope": scope}

    def count_resource(self, name: str, amount: int) -> None:
        self.fields.setdefault("resources", {})[name] = amount
        self.lines[f"resource {name}"] = self.reading.line

    def depend(self, kind: str, jobs: list[str]) -> None:
        entries = self.fields.setdefault("dependencies", [])
        self.lines["dependencies"] = self.reading.line
        if entries and entries[-1]["type"] == kind:
            entries[-1]["jobs"] += jobs
        else:
            entries.append({"type": kind, "jobs": jobs})

    def export(self, entry: str) -> None:
        """`NAME=VALUE`, or a bare name, whose value the job gets anyway."""
        name, has_value, value = entry.partition("=")
        if not name:
            raise RaccoonError(f"{entry[:40]!r} has no variable's name; write NAME=VALUE")
        self.own_variables.append(name)
        if has_value:
            self.variables[name] = value
        elif name not in self.reading.environment:
            self.reading.warn(f"the variable {name[:80]} is not set, so the job does not get it")

    def finish(self) -> None:
        # It may be given before the array is.
        if (cap := self.fields.pop("max_running", None)) and "array" in self.fields:
            self.fields["array"]["max_running"] = cap
        with self.reading.at(self.size.line):
            fields, stated = self.size.settle(self.reading.warn)
            self.fields |= fields
            self.stated = stated | self.stated
        if self._memory is None:
            return
        if not (size_bytes := self.fields["memory_bytes"]):
            del self.fields["memory_bytes"], self.fields["memory_scope"]
        elif size_bytes < _SUSPECT_MEMORY_BYTES:
            self.reading.warn(
                f"{self._memory.option} comes to {size_bytes:,} bytes, too few for most programs; write it as 2GB",
                self._memory.line,
            )
        elif self._memory.doubt and (self.fields["memory_scope"] != "job" or self.size.total_tasks > 1):
            self.reading.warn(self._memory.doubt, self._memory.line)

    def resize(self) -> Size:
        """The size, for the present line to change."""
        self.size.line = self.reading.line
        return self.size
