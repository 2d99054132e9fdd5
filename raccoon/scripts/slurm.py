"""`#SBATCH` directives, as Slurm's sbatch(1) describes them."""

import math
import re
from collections.abc import Sequence

from raccoon.model.errors import RaccoonError
from raccoon.model.request import DEPENDENCY_KINDS
from raccoon.node_names import expand, terms_of
from raccoon.scripts import values
from raccoon.scripts.options import (
    ALREADY_SO,
    EXCLUSIVE,
    WAIT,
    Option,
    Syntax,
    field,
    read_directives,
    size,
    size_range,
    split_letter,
    switch,
)
from raccoon.scripts.slurm_time import parse_begin
from raccoon.scripts.step import Note, Reading, Step

# Listed because an option may be cut short, as long as no other starts in the same way.
_MEANINGLESS = (
    "acctg-freq batch bb bbf cluster-constraint clusters comment container container-id contiguous core-spec "
    "cores-per-socket cpu-freq deadline delay-boot distribution exclude export-file extra "
    "extra-node-info get-user-env gid gpu-bind gpu-freq gpus-per-socket gres-flags help hint ignore-pbs "
    "kill-on-invalid-dep mcs-label mem-bind mincpus network nice no-kill nodefile ntasks-per-core "
    "ntasks-per-socket overcommit oversubscribe power prefer priority profile propagate qos quiet "
    "reboot reservation signal sockets-per-node spread-job switches test-only thread-spec threads-per-core time-min "
    "tmp tres-bind tres-per-task uid usage use-min-nodes verbose version wait-all-nodes wckey wrap"
)
_LETTERS = (
    "A:account a:array b:begin C:constraint c:cpus-per-task D:chdir d:dependency e:error G:gpus H:hold i:input "
    "J:job-name L:licenses N:nodes n:ntasks o:output p:partition t:time W:wait w:nodelist"
)
_MAIL_TYPES = {
    "BEGIN": ["begin"],
    "END": ["end"],
    "FAIL": ["abort"],
    "REQUEUE": ["requeue"],
    "NONE": [],
    "ALL": ["begin", "end", "abort", "requeue"],
}
_OTHER_MAIL_TYPE = re.compile("TIME_LIMIT(_[589]0)?|INVALID_DEPEND|STAGE_OUT|ARRAY_TASKS")
_PER_GPU = ("--ntasks-per-gpu", "--cpus-per-gpu", "--mem-per-gpu")
_MOST_HOSTS = 10_000


def _time(step: Step, text: str) -> None:
    days, has_days, rest = text.rpartition("-")
    form = "minutes, MM:SS, HH:MM:SS or D-HH[:MM[:SS]]"
    if text.upper() in ("INFINITE", "UNLIMITED", "-1"):
        seconds = 0
    elif has_days:
        seconds = values.count(days, 0) * 86400 + values.clock(rest, (3600, 60, 1)[: rest.count(":") + 1], form)
    else:
        seconds = values.clock(text, (3600, 60, 1) if ":" in text else (60,), form)
    step.set_limit("wall_seconds", values.bounded_seconds(math.ceil(seconds / 60) * 60))


def _mail_types(step: Step, text: str) -> None:
    """As in sbatch, each line adds to those before it, and a list needs only one word that is known."""
    words = values.comma_list(text.upper())
    if not any(word in _MAIL_TYPES or _OTHER_MAIL_TYPE.fullmatch(word) for word in words):
        raise RaccoonError(f"{text[:40]!r} is not one of {', '.join(_MAIL_TYPES)}")
    events: list[str] = []
    for word in words:
        if word not in _MAIL_TYPES:
            step.reading.ignore(f"the mail type {word}")
        events += _MAIL_TYPES.get(word, ())
    values.set_mail_events(step, [*step.fields.get("mail_events", ()), *([] if "NONE" in words else events)])


def _array(step: Step, text: str) -> None:
    # A cap of 0 is no cap.
    values.set_array(step, re.sub(r"[\[\]]|%0+$", "", text))


def _dependencies(step: Step, text: str) -> None:
    if "?" in text:
        raise RaccoonError("a job cannot wait for one of several conditions (?); join them with commas")
    step.fields.pop("dependencies", None)
    for entry in text.split(","):
        kind, *jobs = entry.split(":") if not entry[:1].isdigit() else ("afterany", *entry.split(":"))
        if kind == "aftercorr":
            step.reading.warn("aftercorr waits for the whole array here, not task by task")
        kind = {"aftercorr": "afterok", "afterburstbuffer": "afterany"}.get(kind, kind)
        if kind not in DEPENDENCY_KINDS or bool(jobs) == (kind == "singleton") or not all(jobs):
            raise RaccoonError(f"{entry[:40]!r} is not a dependency; write it as afterok:12:13 or singleton")
        if "+" in entry:
            step.reading.warn(f"the delay in {entry[:40]} is ignored")
        step.depend(kind, [job.partition("+")[0].removesuffix("_*") for job in jobs])


def _gpus(step: Step, text: str, scope: str) -> None:
    kind, _, number = text.rpartition(":")
    if kind:
        step.reading.warn(f"the GPU type {kind[:40]} is ignored; a node property (--constraint) can choose it")
    step.resize().gpus = values.count(number, 0), scope


def _generic_resources(step: Step, text: str) -> None:
    for entry in text.split(","):
        name, *rest = entry.removeprefix("gres/").split(":")
        if name == "gpu":
            _gpus(step, ":".join(rest if rest and values.is_number(rest[-1]) else [*rest, "1"]), "node")
        elif entry != "none":
            step.reading.ignore(f"--gres {entry}")


def _licences(step: Step, text: str) -> None:
    for entry in text.split(","):
        name, number = re.split("[:*]|$", entry, maxsplit=1)
        step.count_resource(name.partition("@")[0], values.count(number or "1"))


def _constraint(step: Step, text: str) -> None:
    words = re.split("[&,]", text)
    if all(map(values.PROPERTY.fullmatch, words)):
        step.resize().properties = words
    else:
        step.reading.ignore(f"--constraint {text}", "; only properties joined by & count")


def parse_hosts(text: str) -> list[str]:
    """`n[01-03,7],login`."""
    hosts: list[str] = []
    for term in terms_of(text):
        if not re.fullmatch(r"[\w.,\[\]-]+", term):
            raise RaccoonError(f"{term[:40]!r} is not a list of nodes; write it as n1,n[3-5]")
        hosts += expand(term)
        if len(hosts) > _MOST_HOSTS:
            raise RaccoonError(f"the list is over the limit of {_MOST_HOSTS:,} nodes")
    return list(dict.fromkeys(hosts))


def _export(step: Step, text: str) -> None:
    entries = values.comma_list(text)
    if "ALL" not in map(str.upper, entries):
        step.reading.warn("--export cannot keep variables out: a job gets your whole environment")
    for entry in entries:
        if entry.upper() not in ("ALL", "NONE", "NIL"):
            step.export(entry)


def _appends(text: str) -> bool:
    if not text or not ("append".startswith(text) or "truncate".startswith(text)):
        raise RaccoonError(f"{text[:40]!r} is neither append nor truncate")
    return text[0] == "a"


def _memory(option: str, scope: str) -> Option:
    return Option(lambda step, text: step.ask_memory(option, values.size_bytes(text, "m"), scope))


_LONG: dict[str, Option | None] = {
    **dict.fromkeys(_MEANINGLESS.split()),
    "account": field("project"),
    "array": Option(_array),
    "begin": Option(lambda step, text: step.set("begin", (text, parse_begin(text, step.reading.now)))),
    "chdir": field("workdir"),
    "constraint": Option(_constraint),
    "cpus-per-gpu": field("--cpus-per-gpu", values.count),
    "cpus-per-task": size("cpus_per_task", values.count),
    "dependency": Option(_dependencies),
    "error": field("stderr"),
    "exclusive": EXCLUSIVE,
    "export": Option(_export),
    "gpus": Option(lambda step, text: _gpus(step, text, "job")),
    "gpus-per-node": Option(lambda step, text: _gpus(step, text, "node")),
    "gpus-per-task": Option(lambda step, text: _gpus(step, text, "task")),
    "gres": Option(_generic_resources),
    "hold": switch("hold"),
    "input": field("stdin"),
    "job-name": field("name"),
    "licenses": Option(_licences),
    "mail-type": Option(_mail_types),
    "mail-user": Option(values.set_mail_to),
    "mem": _memory("--mem", "node"),
    "mem-per-cpu": _memory("--mem-per-cpu", "process"),
    "mem-per-gpu": field("--mem-per-gpu", lambda text: values.size_bytes(text, "m")),
    "no-requeue": switch("rerun", False),
    "nodelist": size("hosts", parse_hosts),
    "nodes": size_range("nodes", "-"),
    "ntasks": size("tasks", values.count),
    "ntasks-per-gpu": field("--ntasks-per-gpu", values.count),
    "ntasks-per-node": size("tasks_per_node", values.count),
    "open-mode": field("append_output", _appends),
    "output": field("stdout"),
    "parsable": ALREADY_SO,
    "partition": field("queue"),
    "requeue": switch("rerun"),
    "tasks-per-node": size("tasks_per_node", values.count),
    "time": Option(_time),
    "wait": WAIT,
    "workdir": field("workdir"),
}
_OPTIONS = {f"--{name}": option for name, option in _LONG.items()} | {
    f"-{pair[0]}": _LONG[pair[2:]] for pair in _LETTERS.split()
}


def _split(word: str) -> tuple[str, str | None]:
    if not word.startswith("--"):
        return split_letter(word)
    name, has_value, value = word.partition("=")
    longer = [] if name in _OPTIONS else [option for option in _OPTIONS if option.startswith(name)]
    if len(longer) > 1:
        raise RaccoonError(f"{name} could be any of {', '.join(sorted(longer)[:6])}; write it in full")
    return longer[0] if longer else name, value if has_value else None


def read(directives: Sequence[Note], reading: Reading) -> list[Step]:
    step = Step(reading)
    read_directives(step, directives, Syntax(_OPTIONS, _split, comment_within_word=True))
    if "stdout" in step.fields and "stderr" not in step.fields:
        step.fields["join"] = "oe"
    for option in _PER_GPU:
        if amount := step.fields.pop(option, 0):
            with reading.at(step.lines[option]):
                _for_each_gpu(step, option, amount)
    return [step]


def _for_each_gpu(step: Step, option: str, amount: int) -> None:
    shape = step.size
    count, scope = shape.gpus
    gpus = count * {"job": 1, "node": shape.total_nodes, "task": shape.total_tasks}[scope]
    if option == "--ntasks-per-gpu" and shape.tasks and not gpus:
        shape.gpus = -(-shape.tasks // amount), "job"
    elif not gpus:
        step.reading.warn(f"{option} is ignored: the script asks for no GPU")
    elif option == "--mem-per-gpu":
        step.ask_memory(option, amount * -(-gpus // shape.total_nodes), "node")
    elif option == "--cpus-per-gpu" and not shape.cpus_per_task:
        shape.cpus_per_task = -(-gpus * amount // shape.total_tasks)
    elif option == "--ntasks-per-gpu" and not (shape.tasks or shape.tasks_per_node or scope == "task"):
        shape.tasks = gpus * amount
    else:
        step.reading.warn(f"{option} is ignored: other options give that number")
