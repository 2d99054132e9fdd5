"""`#PBS` directives and qsub's flags, in the forms of both TORQUE and PBS Pro."""

import re
from collections.abc import Sequence

from raccoon.model.errors import RaccoonError
from raccoon.model.start_time import parse_pbs_time
from raccoon.scripts import values
from raccoon.scripts.options import (
    ALREADY_SO,
    Option,
    Syntax,
    field,
    read_directives,
    read_words,
    second_project,
    split_letter,
    split_words,
    switch,
)
from raccoon.scripts.pbs_resources import apply_resources
from raccoon.scripts.step import COMMAND_LINE, Note, Reading, Step

_MAIL_LETTERS = {"a": "abort", "b": "begin", "e": "end", "f": "abort", "j": "", "n": "", "p": ""}
_AFTER = {"after": "after", "afterstart": "after", **{kind: kind for kind in ("afterok", "afternotok", "afterany")}}


def _join(text: str) -> str:
    if text not in ("oe", "eo", "n"):
        raise RaccoonError(f"{text[:40]!r} is not one of oe, eo and n")
    return "" if text == "n" else text


def _array(step: Step, text: str, task_separator: str) -> None:
    values.set_array(step, text)
    step.task_separator = task_separator


def _shell(step: Step, text: str) -> None:
    paths = text.split(",")
    step.shell = min(paths, key=lambda path: "@" in path).partition("@")[0]


def _attributes(step: Step, text: str) -> None:
    # A comma starts the next attribute only before NAME=, since dependencies are a list too.
    for entry in re.split(r",(?=\w+=)", text):
        name, _, value = entry.partition("=")
        value = value.strip("'\"")
        if name == "depend":
            _dependencies(step, value)
        elif name == "umask":
            if not re.fullmatch("0?[0-7]{1,3}", value):
                raise RaccoonError(f"{value[:40]!r} is not a umask; write it as 022")
            step.set("umask", int(value, 8))
        elif name == "block":
            step.waits = values.yes(value)
        elif name == "max_run_subjobs":
            step.set("max_running", values.count(value))
        elif name == "group_list":
            step.reading.warn(f"-W {entry[:80]} is ignored; `cmsubmit -g` chooses a group, and -A a project")
        else:
            step.reading.ignore(f"-W {entry}")


def _dependencies(step: Step, text: str) -> None:
    step.fields.pop("dependencies", None)
    for entry in text.split(","):
        word, *jobs = entry.split(":")
        if kind := _AFTER.get(word.removesuffix("array")):
            if not jobs or not all(jobs):
                raise RaccoonError(f"{word} needs a job id, as in {word}:12")
            step.depend(kind, jobs)
        elif word.startswith(("before", "on", "sync", "runone")):
            step.reading.ignore(f"the dependency {entry}", "; have the later job wait with afterok")
        else:
            raise RaccoonError(f"{word[:40]!r} is not one of afterok, afternotok, afterany and after")


_OPTIONS: dict[str, Option | None] = {
    "-a": Option(lambda step, text: step.set("begin", (text, parse_pbs_time(text, step.reading.now)))),
    "-A": field("project"),
    "-d": field("workdir"),
    "-e": field("stderr"),
    "-h": switch("hold"),
    "-j": field("join", _join),
    "-J": Option(lambda step, text: _array(step, text, ".")),
    "-m": Option(lambda step, text: values.set_mail_letters(step, text.replace(",", ""), _MAIL_LETTERS)),
    "-M": Option(values.set_mail_to),
    "-N": field("name"),
    "-o": field("stdout"),
    "-P": second_project("-P"),
    "-q": field("queue"),
    "-r": field("rerun", values.yes),
    "-S": Option(_shell),
    "-t": Option(lambda step, text: _array(step, text, "-")),
    "-v": Option(values.export_list),
    "-V": ALREADY_SO,
    "-w": field("workdir"),
    "-W": Option(_attributes),
}


def read(directives: Sequence[Note], reading: Reading) -> list[Step]:
    step = Step(reading)
    resources: dict[str, Note] = {}

    def note_resources(step: Step, text: str) -> None:
        for item in values.comma_list(text):
            name, _, value = item.partition("=")
            # The last of each counts, and the order of the lines is kept.
            resources.pop(name, None)
            resources[name] = Note(reading.line, value)

    options = _OPTIONS | {
        "-l": Option(note_resources),
        "-n": Option(lambda step: note_resources(step, "naccesspolicy=singlejob"), 0),
        "-F": Option(lambda step, text: setattr(step, "arguments", split_words(text))),
    }
    syntax = Syntax(options, split_letter, tolerates_stray_words=True)
    read_directives(step, directives, syntax)
    # Read last, so that they win over the script's.
    for flag, value in reading.qsub_flags or ():
        with reading.at(COMMAND_LINE):
            read_words(step, [flag + value], syntax)
    apply_resources(step, resources)
    return [step]
