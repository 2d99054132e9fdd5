"""Finding a script's directives, and handing them to the reader of their system."""

import importlib
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from raccoon.model.text import TYPOGRAPHIC_DASHES
from raccoon.scripts.step import Note, Reading, Step

MAX_DIRECTIVES = 10_000
MAX_DIRECTIVE_CHARACTERS = 16_384


class Dialect(NamedTuple):
    prefix: str
    module: str
    directive: str  # what a directive line starts with
    sign: str = ""  # what follows in at least one, where ordinary comments may start in the same way
    anywhere: bool = False  # and not only before the first command
    indented: bool = False


_LOADLEVELER_SIGN = (
    r"(?i)\s*(queue\s*(#|$)|(job_\w+|step_name|class|wall_clock_limit|output|error|executable|node|total_tasks)\s*=)"
)
DIALECTS = {
    "pbs": Dialect("#PBS", "pbs", r"#PBS(?=[\s-])", indented=True),
    "slurm": Dialect("#SBATCH", "slurm", r"#SBATCH(?=[\s-])"),
    "lsf": Dialect("#BSUB", "lsf", r"#BSUB(?=[\s-])", indented=True),
    "sge": Dialect("#$", "grid_engine", r"#\$", rf"\s*[-{TYPOGRAPHIC_DASHES}][A-Za-z]", anywhere=True),
    "loadleveler": Dialect("# @", "loadleveler", r"#\s*@", _LOADLEVELER_SIGN, anywhere=True, indented=True),
}
_DIRECTIVE = re.compile(r"(\s*)(?:" + "|".join(f"(?P<{name}>{d.directive})" for name, d in DIALECTS.items()) + ")")
# A mistyped prefix, or that of a further system, such as #SBTACH, #pbs or #MSUB.
_OTHER_PREFIX = re.compile(r"(#(?:[A-Z]{3,7}|(?i:sbatch|pbs|bsub)))\s+--?[A-Za-z]")
_HERE_DOCUMENT = re.compile(r"""(?<!<)<<-?\s*["'\\]?([A-Za-z_]\w*)""")


class Script(NamedTuple):
    dialect: str  # empty if it has no directives
    steps: list[Step]


class _Line(NamedTuple):
    number: int
    dialect: str
    text: str
    flaw: str  # why its own system would not read it

    @property
    def is_certain(self) -> bool:
        return re.match(DIALECTS[self.dialect].sign, self.text) is not None


def read_script(text: str, reading: Reading) -> Script:
    """The first directive decides the system; with qsub's flags it is PBS. Faults are left in `reading`."""
    lines = list(_directive_lines(text, reading))
    first = next((line.dialect for line in lines if line.is_certain and not line.flaw), "")
    dialect = "pbs" if reading.qsub_flags is not None else first
    directives = list(_chosen(lines, dialect, reading))
    if not dialect:
        return Script("", [Step(reading)])
    steps = importlib.import_module(f"raccoon.scripts.{DIALECTS[dialect].module}").read(directives, reading)
    for step in steps:
        step.finish()
    return Script(dialect, steps)


def _directive_lines(text: str, reading: Reading) -> Iterator[_Line]:
    lines = text.split("\n")
    numbered, is_late, count = enumerate(lines, 1), False, 0
    last_seen = {line.strip(): number for number, line in enumerate(lines, 1)} if "<<" in text else {}
    for number, line in numbered:
        match = _DIRECTIVE.match(line)
        if match is None or match.lastgroup is None:
            # A lone colon is how old scripts chose sh.
            is_command = line.strip()[:1] not in ("", "#") and line.strip() != ":"
            is_late |= is_command
            if not is_late and (other := _OTHER_PREFIX.match(line)):
                reading.warn(f"this line is only a comment: Raccoon reads no {other[1]} lines", number)
            # The directives in a here-document are those of another script, which this one writes.
            if is_command and (here := _HERE_DOCUMENT.search(line)) and last_seen.get(here[1], 0) > number:
                next(following for _, following in numbered if following.strip() == here[1])
            continue
        dialect, body = DIALECTS[match.lastgroup], line[match.end() :].rstrip()
        while (
            body.endswith("\\") and match.lastgroup in ("pbs", "loadleveler") and len(body) <= MAX_DIRECTIVE_CHARACTERS
        ):
            following = next(numbered, (0, ""))[1].strip()
            body = body[:-1] + re.sub(r"^#(PBS|\s*@)?\s*", "", following)
        flaw = ""
        if is_late and not dialect.anywhere:
            flaw = "it comes after the first command"
        elif match[1] and not dialect.indented:
            flaw = "it does not start in the first column"
        found = _Line(number, match.lastgroup, body, flaw)
        count += found.is_certain
        if found.is_certain and (count > MAX_DIRECTIVES or len(body) > MAX_DIRECTIVE_CHARACTERS or "\0" in body):
            limits = f"{MAX_DIRECTIVES:,} directives, of {MAX_DIRECTIVE_CHARACTERS:,} characters each and without NUL"
            reading.errors.append(Note(number, f"a script may have at most {limits}"))
            return
        yield found._replace(text=body[:MAX_DIRECTIVE_CHARACTERS])


def _chosen(lines: Sequence[_Line], dialect: str, reading: Reading) -> Iterator[Note]:
    others = set()
    for line in lines:
        prefix = DIALECTS[line.dialect].prefix
        if line.dialect != dialect:
            if line.is_certain and line.dialect not in others:
                others.add(line.dialect)
                cause = f"the script is read by its {DIALECTS[dialect].prefix} lines" if dialect else line.flaw
                reading.warn(f"this and any later {prefix} lines are ignored: {cause}", line.number)
        elif line.flaw:
            if line.is_certain:
                reading.warn(f"this {prefix} line is ignored: {line.flaw}", line.number)
        elif dialect == "sge" and not line.is_certain:
            # Most often a command that starts with a variable, commented out.
            if line.text.partition("#")[0].strip():
                reading.warn("this #$ line holds no option, and is ignored", line.number)
        else:
            yield Note(line.number, line.text)
