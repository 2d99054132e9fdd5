"""`# @ keyword = value` statements. Each `queue` ends a step, and the next step starts from the same keywords."""

import os.path
import re
from collections.abc import Callable, Sequence

from raccoon.model.errors import RaccoonError
from raccoon.model.start_time import local_moment
from raccoon.model.text import suggestion
from raccoon.scripts import values
from raccoon.scripts.macros import MACRO, expand_macros, site_macros
from raccoon.scripts.options import SHELL, Option, field, size, size_range, split_words
from raccoon.scripts.step import Note, Reading, Step

MAX_STEPS = 1000
_OTHER_LIMITS = [f"{name}_limit" for name in ("as", "core", "data", "file", "memlock", "nofile", "rss", "stack")]
_NOTIFICATIONS = {
    "always": ["begin", "end", "abort"],
    "complete": ["end"],
    "error": ["abort"],
    "never": [],
    "start": ["begin"],
}
# A step that was removed or never ran has a code above 1000, so `>= 0` holds however a step ends.
_CONDITIONS = {"==0": "afterok", "<=0": "afterok", "!=0": "afternotok", ">0": "afternotok", ">=0": "afterany"}


def _limit(key: str) -> Option:
    def act(step: Step, text: str) -> None:
        hard, _, soft = map(str.strip, text.strip('"').partition(","))
        if hard and soft and soft != hard:
            step.reading.warn(f"the soft limit {soft[:40]} is ignored: no warning signal is sent here")
        is_open = (word := hard or soft).lower() in ("unlimited", "rlim_infinity", "copy")
        step.set_limit(key, 0 if is_open else values.clock(word, (3600, 60, 1), "HH:MM:SS"))

    return Option(act)


def _resources(scope: str) -> Option:
    def act(step: Step, text: str) -> None:
        item = re.compile(r"\b(\w+)\s*\(([^()]*)\)")
        if item.sub("", text).strip():
            raise RaccoonError(f"{text[:40]!r} is not a list such as ConsumableCpus(1) ConsumableMemory(2gb)")
        for name, amount in ((name, amount.strip()) for name, amount in item.findall(text)):
            if name.lower() == "consumablememory":
                step.ask_memory(f"the memory of each {scope}", values.size_bytes(amount, "m"), scope)
            elif name.lower() == "consumablecpus":
                step.set(f"{scope} cpus", values.count(amount))
            else:
                values.set_site_resource(step, name, amount)

    return Option(act)


def _notification(step: Step, text: str) -> None:
    if text.lower() not in _NOTIFICATIONS:
        raise RaccoonError(f"{text[:40]!r} is not one of {', '.join(_NOTIFICATIONS)}")
    values.set_mail_events(step, _NOTIFICATIONS[text.lower()])


def _start_date(step: Step, text: str) -> None:
    match = re.fullmatch(r"(\d\d?)/(\d\d?)/(\d{4}|\d\d)(?:\s+(\d\d?):(\d\d)(?::(\d\d))?)?", text, re.ASCII)
    if match is None:
        raise RaccoonError(f"{text[:40]!r} is not a start time; write it as MM/DD/YYYY HH:MM")
    month, day, year, *time = (int(part or 0) for part in match.groups())
    step.set("begin", (text, local_moment(text, year + 2000 * (year < 100), month, day, *time)))


def _environment(step: Step, text: str) -> None:
    for entry in filter(None, map(str.strip, text.split(";"))):
        if entry.startswith("!"):
            step.reading.warn(f"{entry[:40]} is ignored: a job gets your whole environment")
        elif entry.upper() != "COPY_ALL":
            name, equals, value = map(str.strip, _filled(step, entry).partition("="))
            step.export(name.removeprefix("$") + equals + value.strip('"'))


def _job_type(step: Step, text: str) -> None:
    if text.lower() not in ("serial", "parallel", "mpich"):
        step.reading.ignore(f"job_type = {text}")


def _requirements(step: Step, text: str) -> None:
    for term in text.split("&&"):
        match = re.fullmatch(rf'[(\s]*(machine|feature)\s*==\s*"({values.PROPERTY.pattern})"[)\s]*', term, re.I)
        if match is None or "||" in text:
            step.reading.ignore(f"the requirement {term.strip()}")
        else:
            (step.resize().hosts if match[1].lower() == "machine" else step.resize().properties).append(match[2])


def _dependency(step: Step, text: str) -> None:
    for term in text.split("&&"):
        match = re.fullmatch(r"\(*([\w.]+)([<>=!]=?0)\)*", "".join(term.split()))
        if match is None or match[2] not in _CONDITIONS:
            raise RaccoonError(
                f"cannot wait for {term.strip()[:40]!r}; use STEP == 0, STEP != 0 and STEP >= 0, joined by &&"
            )
        step.depend(_CONDITIONS[match[2]], [match[1]])


def _filled(step: Step, text: str) -> str:
    text = expand_macros(text, step.macros)
    if left := MACRO.search(text):
        step.reading.warn(f"{left[0][:40]} has no value here, and stays as it is")
    return text


def _expanded(act: Callable[..., object]) -> Option:
    return Option(lambda step, text: act(step, _filled(step, text)))


def _job_name(step: Step, text: str) -> None:
    step.stated["name"] = text
    step.set("name", _filled(step, text))


_KEYWORDS = {
    "account_no": field("project"),
    "arguments": _expanded(lambda step, text: setattr(step, "arguments", split_words(text))),
    "class": field("queue"),
    "cpu_limit": _limit("process seconds"),
    "dependency": Option(_dependency),
    "environment": Option(_environment),
    "error": field("stderr"),
    "executable": _expanded(lambda step, text: setattr(step, "command", [os.path.join(".", text)])),
    "hold": field("hold", bool),
    "initialdir": field("workdir"),
    "input": field("stdin"),
    "job_cpu_limit": _limit("cpu_seconds"),
    "job_name": Option(_job_name),
    "job_type": Option(_job_type),
    "min_processors": size("tasks", values.count),
    "node": size_range("nodes", ","),
    "node_resources": _resources("node"),
    "node_usage": size("exclusive", lambda text: text.lower() != "shared"),
    "notification": Option(_notification),
    "notify_user": _expanded(values.set_mail_to),
    "output": field("stdout"),
    "parallel_threads": field("process cpus", values.count),
    "requirements": Option(_requirements),
    "resources": _resources("process"),
    "restart": field("rerun", values.yes),
    "shell": SHELL,
    "startdate": Option(_start_date),
    "step_name": Option(lambda step, text: setattr(step, "name", text)),
    "tasks_per_node": size("tasks_per_node", values.count),
    "total_tasks": size("tasks", values.count),
    "wall_clock_limit": _limit("wall_seconds"),
}


def read(directives: Sequence[Note], reading: Reading) -> list[Step]:
    steps: dict[str, Step] = {}
    keywords: dict[str, Note] = {}
    unqueued = 0
    for line, text in directives:
        keyword, equals, value = map(str.strip, re.sub(r"(?<!\S)#.*", "", text).partition("="))
        with reading.at(line):
            if keyword.lower() == "queue" and not value:
                _queue(steps, keywords, reading)
                unqueued = 0
            elif equals and re.fullmatch(r"[\w.]+", keyword):
                keywords[keyword.lower()], unqueued = Note(line, value), unqueued or line
            elif keyword.lower().partition(" ")[0] in _KEYWORDS:
                raise RaccoonError(f"{keyword[:40]!r} has no =; write it as keyword = value")
            elif keyword:
                reading.ignore(repr(text.strip()[:40]))
    if unqueued and steps:
        reading.warn("no `# @ queue` follows this line, so it and those after it are ignored", unqueued)
    elif not steps:
        reading.warn("there is no `# @ queue`, so the whole file is taken as one step", directives[-1].line)
        _queue(steps, keywords, reading)
    return list(steps.values())


def _queue(steps: dict[str, Step], keywords: dict[str, Note], reading: Reading) -> None:
    if len(steps) == MAX_STEPS:
        raise RaccoonError(f"a script may have at most {MAX_STEPS:,} steps")
    step, number = Step(reading), str(len(steps))
    step.name = number
    step.macros = {**site_macros(reading.path), "stepid": number, "process": number, "step_name": number}
    step.macros |= {keyword: note.text for keyword, note in keywords.items()}
    step.macros["base_executable"] = os.path.basename(step.macros["executable"])
    for keyword, (line, value) in keywords.items():
        with reading.at(line, keyword):
            if keyword not in _KEYWORDS:
                may_be_a_slip = len(keyword) < 40 and keyword not in _OTHER_LIMITS
                reading.ignore(keyword, suggestion(keyword, _KEYWORDS) if may_be_a_slip else "")
            elif value:
                _KEYWORDS[keyword].act(step, value)
    _share_out(step)
    step.variables["LOADL_STEP_NAME"] = step.name
    for awaited in (job for entry in step.fields.get("dependencies", ()) for job in entry["jobs"]):
        if awaited not in steps:
            reading.errors.append(Note(step.lines["dependencies"], f"there is no earlier step named {awaited[:40]}"))
    if step.name in steps:
        reading.errors.append(Note(reading.line, f"there is already a step named {step.name[:40]}"))
    steps[step.name] = step
    for own in ("dependency", "step_name"):
        keywords.pop(own, None)


def _share_out(step: Step) -> None:
    """LoadLeveler counts for each task or node, and Raccoon for each processor."""
    shape, fields = step.size, step.fields
    tasks_per_node = shape.tasks_per_node or -(-(shape.tasks or 1) // (shape.nodes or 1))
    if seconds := fields.pop("process seconds", 0):
        if "cpu_seconds" in fields:
            step.reading.warn("cpu_limit is ignored: job_cpu_limit counts", step.lines["process seconds"])
        fields.setdefault("cpu_seconds", seconds)
    if "cpu_seconds" in fields:
        fields["cpu_seconds"] *= shape.total_tasks
    node_cpus = fields.pop("node cpus", 0)
    shape.cpus_per_task = fields.pop("process cpus", -(-node_cpus // tasks_per_node))
    if fields.get("memory_scope") == "process" and shape.cpus_per_task > 1:
        step.stated["memory_bytes"] = fields["memory_bytes"]
        fields["memory_bytes"] = -(-fields["memory_bytes"] // shape.cpus_per_task)
