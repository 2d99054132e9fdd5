"""`#$` directives, as Grid Engine's submit(1) and sge_types(5) describe them."""

import re
from collections.abc import Sequence

from raccoon.model.errors import RaccoonError
from raccoon.model.start_time import parse_grid_engine_time
from raccoon.scripts import values
from raccoon.scripts.options import ALREADY_SO, Option, Syntax, field, read_directives, second_project, switch
from raccoon.scripts.step import Note, Reading, Step

_MAIL_LETTERS = {"a": "abort", "b": "begin", "e": "end", "s": "suspend", "n": ""}
# In order of precedence. Each is for one slot.
_MEMORY = ("h_vmem", "h_rss", "h_data", "s_vmem", "s_rss")
_TIMES = {"h_rt": "wall_seconds", "h_cpu": "cpu_seconds"}
# Each site names its own parallel environments. These are the usual names of those that keep to one node.
_ONE_NODE = re.compile(
    r"smp|shm|share|thread|openmp(?!i)|(?<![a-z])omp(?![a-z])|serial|local|^multicore$", re.IGNORECASE
)
_MEANINGLESS = (
    "-@ -ac -ar -b -binding -c -ckpt -clear -C -dc -display -dl -js -jsv -masterq -notify -now -p -pty -R -sc "
    "-shell -verify -w"
)


def _seconds(text: str) -> int:
    if text.upper() == "INFINITY":
        return 0
    if text.count(":") == 1:
        raise RaccoonError(f"the time {text[:40]!r} is ambiguous; write {text[:40]}:00 or 0:{text[:40]}")
    filled = ":".join(part or "0" for part in text.split(":"))
    return values.clock(filled, (3600, 60, 1), "HH:MM:SS, or seconds")


def _resources(step: Step, text: str) -> None:
    for item in values.comma_list(text):
        name, _, value = item.partition("=")
        if name in (*_MEMORY, *_TIMES, "s_rt") and not value:
            raise RaccoonError(f"{name} has no value; write {name}=VALUE without blanks")
        if name in _TIMES:
            step.set_limit(_TIMES[name], _seconds(value))
        elif name == "s_rt":
            step.set("soft_seconds", _seconds(value))
        elif name in _MEMORY:
            size = 0 if value.upper() == "INFINITY" else values.size_bytes(value, "b", _base(value))
            step.ask_memory(name, size, "process", _MEMORY.index(name))
        elif name in ("h", "hostname") and values.PROPERTY.fullmatch(value):
            step.resize().hosts = [value]
        elif name in ("q", "qname") and value:
            step.set("queue", value)
        elif name in ("excl", "exclusive"):
            step.resize().exclusive = value != "0" and (value in ("", "1") or values.yes(value))
        else:
            values.set_site_resource(step, name, value)


def _base(size: str) -> int:
    return 1000 if size.endswith(tuple("kmgt")) else 1024


def _parallel_environment(step: Step, name: str, slots: str) -> None:
    size = step.resize()
    size.tasks = values.least_of_range(step, slots.partition(",")[0], "-")
    size.on_one_node = _ONE_NODE.search(name) is not None
    step.variables["PE"] = name


def _array(step: Step, text: str) -> None:
    # The manual has only 1-22, but many scripts in use say 1:22.
    values.set_array(step, re.sub("^([0-9]+):", r"\1-", text))


def _hold_for(step: Step, text: str) -> None:
    step.depend("afterany", values.comma_list(text))


def _hold_for_tasks(step: Step, text: str) -> None:
    step.reading.warn("-hold_jid_ad waits for the whole array here, not task by task")
    _hold_for(step, text)


def _any_host(text: str) -> str:
    """Of `[[host]:]path,...`, the path that is not for one host."""
    return min(text.split(","), key=lambda path: ":" in path[1:]).split(":", 1)[-1]


_OPTIONS: dict[str, Option | None] = {
    **dict.fromkeys(_MEANINGLESS.split()),
    **dict.fromkeys(("-V", "-terse"), ALREADY_SO),
    "-a": Option(lambda step, text: step.set("begin", (text, parse_grid_engine_time(text, step.reading.now)))),
    "-A": second_project("-A"),
    "-cwd": Option(lambda step: step.fields.pop("workdir", None), 0),
    "-e": field("stderr", _any_host),
    "-h": switch("hold"),
    "-hold_jid": Option(_hold_for),
    "-hold_jid_ad": Option(_hold_for_tasks),
    "-i": field("stdin", _any_host),
    "-j": field("join", lambda text: "oe" * values.yes(text)),
    "-m": Option(lambda step, text: values.set_mail_letters(step, text.replace(",", ""), _MAIL_LETTERS)),
    "-M": Option(values.set_mail_to),
    "-N": field("name"),
    "-o": field("stdout", _any_host),
    "-P": field("project"),
    "-pe": Option(_parallel_environment, 2),
    "-r": field("rerun", values.yes),
    "-S": Option(lambda step, text: setattr(step, "shell", _any_host(text))),
    "-sync": Option(lambda step, text: setattr(step, "waits", values.yes(text))),
    "-t": Option(_array),
    "-tc": field("max_running", lambda text: values.count(text, 0)),
    "-v": Option(values.export_list),
    "-wd": field("workdir"),
}


def read(directives: Sequence[Note], reading: Reading) -> list[Step]:
    step, options = Step(reading), dict(_OPTIONS)
    hard = {"-l": Option(_resources), "-q": field("queue")}
    soft = dict.fromkeys(hard, Option(lambda _, text: reading.ignore(f"the soft request {text}")))
    options |= hard | {
        "-hard": Option(lambda _: options.update(hard), 0),
        "-soft": Option(lambda _: options.update(soft), 0),
    }
    read_directives(step, directives, Syntax(options, lambda word: (word, None), comment_within_word=True))
    _combine(step)
    return [step]


def _combine(step: Step) -> None:
    fields = step.fields
    fields["append_output"] = True
    if "cpu_seconds" in fields:
        fields["cpu_seconds"] *= step.size.tasks or 1
    if seconds := fields.pop("soft_seconds", None):
        outcome = "is ignored" if "wall_seconds" in fields else "is taken as the time limit"
        step.reading.warn(f"s_rt {outcome}: no warning signal is sent here", step.lines["soft_seconds"])
        fields.setdefault("wall_seconds", seconds)
