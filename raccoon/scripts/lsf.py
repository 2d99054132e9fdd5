"""`#BSUB` directives, as LSF's bsub(1) describes them."""

import datetime
import re
from collections.abc import Sequence

from raccoon.model.errors import RaccoonError
from raccoon.model.start_time import local_moment
from raccoon.scripts import values
from raccoon.scripts.options import (
    EXCLUSIVE,
    SHELL,
    WAIT,
    Option,
    Syntax,
    field,
    read_directives,
    size,
    size_range,
    switch,
)
from raccoon.scripts.step import Note, Reading, Step

_MEANINGLESS = (
    "-a -alloc_flags -app -ar -C -clusters -cn_cu -cn_mem -core_isolation -csm -D -data -datachk -datagrp -E -Ep "
    "-eptl -ext -extsched -F -f -freq -G -g -h -hl -hostfile -I -Ip -Is -IS -ISp -ISs -IX -Jd -jobaff -jsdl -jsm -k "
    "-ln_mem -ln_slots -Lp -mig -network -notify -outdir -p -pack -ptl -Q -rnc -S -s -sla -smt -sp -stage -T -t -ti "
    "-tty -U -ul -V -v -wa -We -wt -XF -Zs"
)
_CONDITIONS = {"done": "afterok", "post_done": "afterok", "ended": "afterany", "exit": "afternotok", "started": "after"}
_CONDITION = re.compile(r"""[(\s]*(?:(\w+)\s*\(\s*)?["']?([^()"',|!]+?)["']?(\s*,\s*\*)?[)\s]*""")
_MEMORY_SCOPES = {"": "job", "job": "job", "host": "node", "task": "process"}
# A smaller number of KB was more likely written for a site that counts in MB.
_LEAST_LIKELY_KB = 500_000


def _seconds(text: str) -> int:
    # What follows a slash names a host whose speed the time is scaled by.
    return values.clock(text.partition("/")[0], (3600, 60), "HH:MM, or minutes")


def _begin(step: Step, text: str) -> None:
    """`[[[year:]month:]day:]hour:minute`, at its next occurrence."""
    parts = text.split(":")
    if not 2 <= len(parts) <= 5:
        raise RaccoonError(f"{text[:40]!r} is not a start time; write it as [[[year:]month:]day:]hour:minute")
    given = [values.count(part, 0) for part in parts]
    today = datetime.datetime.fromtimestamp(step.reading.now)
    present = [today.year, today.month, today.day, today.hour, today.minute]
    date = present[: 5 - len(given)]
    if date and date + given < present:
        tomorrow, (year, month) = today + datetime.timedelta(days=1), divmod(today.year * 12 + today.month, 12)
        date = [[today.year + 1], [year, month + 1], [tomorrow.year, tomorrow.month, tomorrow.day]][len(date) - 1]
    step.set("begin", (text, local_moment(text, *date, *given, 0)))


def _name(step: Step, text: str) -> None:
    if array := re.fullmatch(r"([^\[]*)\[([^\]]*)\](%.*)?", text):
        text = array[1]
        values.set_array(step, array[2] + (array[3] or ""))
    if text:
        step.set("name", text)


def _dependencies(step: Step, text: str) -> None:
    step.fields.pop("dependencies", None)
    for term in text.split("&&"):
        match = _CONDITION.fullmatch(" ".join(term.split()))
        # numdone(12, *) asks that every task of an array be done.
        word = match and (match[1] or "done").removeprefix("num" if match[3] else "")
        if match is None or word not in _CONDITIONS:
            raise RaccoonError(
                f"cannot wait for {term.strip()[:40]!r}; use done, ended, exit and started on jobs, joined by &&"
            )
        job = match[2].strip()
        if job.endswith("[*]"):
            step.reading.warn(f"{job[:40]} waits for the whole array here, not task by task")
        step.depend(_CONDITIONS[word], [job.removesuffix("[*]")])


def _requirements(step: Step, text: str) -> None:
    section = re.compile(r"\b(\w+)\s*\[([^\]]*)\]")
    if re.search(r"[\[\]]", rest := section.sub(" ", text).strip()):
        raise RaccoonError(f"the brackets in {text[:40]!r} do not match")
    if "{" in rest:
        # Each part is for some of the tasks only.
        step.reading.ignore(f"-R {text}")
        return
    if rest := rest.strip("& "):
        step.reading.ignore(f"-R {rest}")
    for name, body in section.findall(text):
        if name not in ("span", "rusage"):
            step.reading.ignore(f"-R {name}[{body}]")
            continue
        body, has_choice, others = body.partition("||")
        if has_choice:
            step.reading.ignore(f"the alternative {others.strip()}")
        for item in re.split("[:,]", body):
            key, _, value = map(str.strip, item.partition("="))
            (_span if name == "span" else _usage)(step, key, value)


def _span(step: Step, key: str, value: str) -> None:
    if key == "hosts" and value == "1":
        step.resize().nodes = 1
    elif key == "ptile" and "!" not in value:
        step.resize().tasks_per_node = values.count(value)
    else:
        step.reading.ignore(f"-R span[{key}={value}]")


def _usage(step: Step, key: str, value: str) -> None:
    amount, _, per = value.partition("/")
    if key == "mem" and per in _MEMORY_SCOPES:
        doubt = f"rusage[mem={amount}] is the whole job's limit; for each task's, write rusage[mem={amount}/task]"
        step.ask_memory("rusage[mem]", values.size_bytes(amount, "m"), _MEMORY_SCOPES[per], doubt="" if per else doubt)
    elif key.startswith("ngpus"):
        # LSF itself prints 1 as 1.00, and people copy that.
        step.resize().gpus = values.count(re.sub(r"\.0*$", "", amount), 0), "task" if per == "task" else "node"
    elif key in ("duration", "decay"):
        step.reading.ignore(f"-R rusage[{key}={value}]")
    else:
        values.set_site_resource(step, key, value)


def _memory_limit(step: Step, text: str) -> None:
    amount = text.rstrip("!")
    is_doubtful = values.is_number(amount) and int(amount) < _LEAST_LIKELY_KB
    doubt = f"-M {amount} is in KB, as in LSF by default; if your site counted in MB, write -M {amount}MB"
    step.ask_memory("-M", values.size_bytes(amount, "k"), "process", 1, doubt * is_doubtful)


def _gpus(step: Step, text: str) -> None:
    step.resize().gpus = 1, "node"
    for item in text.split(":"):
        if item.startswith("num="):
            number, _, per = item.removeprefix("num=").partition("/")
            step.size.gpus = values.count(number, 0), "task" if per == "task" else "node"
        elif item != "-":
            step.reading.ignore(f"-gpu {item}")


def _hosts(step: Step, text: str) -> None:
    if values.PROPERTY.fullmatch(text):
        step.resize().hosts = [text]
    else:
        step.reading.ignore(f"the choice of hosts {text}")


def _environment(step: Step, text: str) -> None:
    for entry in values.comma_list(text):
        if entry == "none" or entry.startswith("~"):
            step.reading.warn(f"-env {entry[:40]} is ignored: a job gets your whole environment")
        elif entry != "all":
            step.export(entry)


def _mail(event: str) -> Option:
    return Option(lambda step: values.set_mail_events(step, [*step.fields.get("mail_events", ()), event]), 0)


def _output(stream: str, appends: bool) -> Option:
    def act(step: Step, path: str) -> None:
        step.set(stream, path)
        # One setting serves both files, and adding to a file loses nothing.
        step.fields["append_output"] = step.fields.get("append_output", False) or appends

    return Option(act)


_OPTIONS: dict[str, Option | None] = {
    **dict.fromkeys(_MEANINGLESS.split()),
    "-B": _mail("begin"),
    "-b": Option(_begin),
    "-c": Option(lambda step, text: step.set_limit("cpu_seconds", _seconds(text))),
    "-cwd": field("workdir"),
    "-e": _output("stderr", appends=True),
    "-env": Option(_environment),
    "-eo": _output("stderr", appends=False),
    "-gpu": Option(_gpus),
    "-H": switch("hold"),
    "-i": field("stdin"),
    "-is": field("stdin"),
    "-J": Option(_name),
    "-K": WAIT,
    "-L": SHELL,
    "-M": Option(_memory_limit),
    "-m": Option(_hosts),
    "-N": _mail("end"),
    "-n": size_range("tasks", ","),
    "-Ne": _mail("abort"),
    "-nnodes": size("nodes", values.count),
    "-o": _output("stdout", appends=True),
    "-oo": _output("stdout", appends=False),
    "-P": field("project"),
    "-q": field("queue"),
    "-R": Option(_requirements),
    "-r": switch("rerun"),
    "-rn": switch("rerun", False),
    "-u": Option(values.set_mail_to),
    "-W": Option(lambda step, text: step.set_limit("wall_seconds", _seconds(text))),
    "-w": Option(_dependencies),
    "-x": EXCLUSIVE,
}


def _split(word: str) -> tuple[str, str | None]:
    """`-W10` is `-W` with its value, but `-wt` is an option of its own."""
    letter = _OPTIONS.get(word[:2])
    if word in _OPTIONS or letter is None or not letter.values or (word[1] in "nWMcb" and not word[2].isdigit()):
        return word, None
    return word[:2], word[2:]


def read(directives: Sequence[Note], reading: Reading) -> list[Step]:
    step = Step(reading)
    read_directives(step, directives, Syntax(_OPTIONS, _split))
    if "stdout" in step.fields and "stderr" not in step.fields:
        step.fields["join"] = "oe"
    shape = step.size
    if shape.tasks_per_node and not shape.nodes:
        # ptile only spreads the tasks; it does not ask for more of them.
        shape.tasks = shape.tasks or 1
        shape.tasks_per_node = min(shape.tasks_per_node, shape.tasks)
    elif shape.nodes == 1 and shape.tasks:
        shape.tasks_per_node = shape.tasks
    return [step]
