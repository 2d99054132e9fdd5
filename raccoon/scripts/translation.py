"""From a step's paths, queue and job ids as its own system writes them to the forms that Raccoon takes."""

import os.path
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from raccoon.scripts.macros import expand_macros
from raccoon.scripts.step import Note, Step

# What each system mails when the script does not say.
_DEFAULT_MAIL = {"pbs": ["abort"], "sge": [], "lsf": [], "slurm": [], "loadleveler": ["end"]}
_VARIABLE = r"\$\{\w+\}|\$\w+"
_TOKENS = {
    "pbs": rf"{_VARIABLE}|\^array_index\^|%",
    "sge": r"\$\{?(?:HOME|USER|JOB_ID|JOB_NAME|HOSTNAME|TASK_ID)\}?|%",
    "lsf": r"%[JIUH]?",
    "slurm": r"%[0-9]*[AaJjNnstux%]|%",
    "loadleveler": r"\$\(\w+\)|%",
}


class Setting(NamedTuple):
    """What a step's words are understood against."""

    dialect: str
    folder: str  # where the script is submitted
    environment: Mapping[str, str]
    step_ids: Mapping[str, str]  # of the steps submitted so far


def bare_id(word: str) -> str:
    """`12.server`, `12[]` and `12[3].server` as Raccoon writes them. Any other word stays as it is."""
    match = re.fullmatch(r"([0-9]+)(?:\[([0-9]*)\]|[-_]([0-9]+))?(?:\.[A-Za-z][\w.@-]*|@[\w.-]+)?", word)
    if match is None:
        return word
    return f"{match[1]}_{task}" if (task := match[2] or match[3]) else match[1]


def translate(step: Step, fields: Mapping[str, Any], flags: Mapping[str, Any], setting: Setting) -> dict[str, Any]:
    """`fields` are the step's with the `flags` laid over them. What a flag gave is already in Raccoon's form."""
    job = {"mail_events": _DEFAULT_MAIL[setting.dialect], **fields, "dialect": setting.dialect, "on_node": True}
    own = fields.keys() - flags.keys()
    if "queue" in own:
        job["queue"] = _queue(step)
    if "dependencies" in own:
        job["dependencies"] = _dependencies(step, setting)
    for key in own & {"workdir", "stdin"}:
        job[key] = _plain_path(step, key, setting)
    if "workdir" in own and setting.dialect == "pbs":
        job.setdefault("output_folder", setting.folder)
    if setting.dialect == "slurm" and "stderr" not in job:
        job.setdefault("join", "oe")
    base = job.get("output_folder") or job.get("workdir", "")
    for stream in {"stdout", "stderr"} - flags.keys():
        path = _pattern(step, stream, "array" in job, setting) if stream in job else ""
        if not path or path.endswith("/") or os.path.isdir(os.path.join(base, path)):
            path = os.path.join(path, _default_name(step, stream, "array" in job, setting.dialect))
        job[stream] = path
    return job


def _queue(step: Step) -> str:
    text = step.fields["queue"]
    queue: str = re.split(r"[@,\s]", text.strip())[0]
    if queue != text:
        step.reading.warn(f"of {text[:80]}, the job uses only {queue or 'the default queue'}", step.lines["queue"])
    return queue


def _dependencies(step: Step, setting: Setting) -> list[dict[str, Any]]:
    entries = step.fields["dependencies"]
    if setting.dialect != "loadleveler":
        return [entry | {"jobs": [bare_id(word) for word in entry["jobs"]]} for entry in entries]
    # In a trial run the earlier steps have no ids yet.
    return [e | {"jobs": [setting.step_ids[name] for name in e["jobs"]]} for e in entries if setting.step_ids]


def _default_name(step: Step, stream: str, is_array: bool, dialect: str) -> str:
    if dialect == "slurm":
        return "slurm-%j.out" if stream == "stdout" else "slurm-%j.err"
    if dialect == "lsf" and stream in step.fields:
        return f"%j.{stream[3:]}"
    return f"%x.{stream[3]}" + (f"%A{step.task_separator}%a" if is_array else "%j")


def _plain_path(step: Step, key: str, setting: Setting) -> str:
    """A path that is needed before the job has an id."""
    pattern = _pattern(step, key, False, setting)
    if re.search("%[^%]", pattern.replace("%%", "")):
        step.reading.errors.append(Note(step.lines[key], "only output files can be named after the job's id or node"))
    return pattern.replace("%%", "%")


def _pattern(step: Step, key: str, is_array: bool, setting: Setting) -> str:
    dialect, path, line = setting.dialect, step.fields[key], step.lines[key]
    if dialect == "loadleveler":
        path = expand_macros(path, step.macros)
    elif dialect == "pbs":
        path = re.sub(r"^[\w.-]+:", "", path)
    if path.startswith("~"):
        path = os.path.expanduser(path)
    meanings = _meanings(is_array, setting)

    def replace(match: re.Match[str]) -> str:
        token = match[0]
        word = token.lower() if dialect == "loadleveler" else re.sub("[{}]|(?<=%)[0-9]+", "", token)
        if dialect == "slurm" and word != token:
            if len(token) == 3 and meanings.get(word) in ("%a", "%A"):
                return token[:2] + meanings[word][1]
            step.reading.warn(f"the number in {token} is not padded with zeros here", line)
        if word in meanings:
            return meanings[word]
        if dialect in ("pbs", "sge") and word[1:] in setting.environment:
            return setting.environment[word[1:]].replace("%", "%%")
        if token != "%":
            step.reading.warn(f"{token[:40]} has no value here, and stays in the name as it is", line)
        return token.replace("%", "%%")

    pattern = re.sub(_TOKENS[dialect], replace, path)
    is_file = pattern and not pattern.endswith("/") and not pattern.startswith("/dev/") and not os.path.isdir(pattern)
    # TORQUE adds the index to whatever name is given.
    return pattern + "-%a" if is_array and is_file and step.task_separator == "-" else pattern


def _meanings(is_array: bool, setting: Setting) -> Mapping[str, str]:
    # All the steps of a LoadLeveler job share its number.
    shared_id = next(iter(setting.step_ids.values()), "%A")
    return {
        "pbs": {
            **dict.fromkeys(("$PBS_ARRAYID", "$PBS_ARRAY_INDEX", "^array_index^"), "%a"),
            "$PBS_JOBID": "%A[%a]" if is_array else "%A",
            "$PBS_JOBNAME": "%x",
        },
        "sge": {
            "$JOB_ID": "%A",
            "$JOB_NAME": "%x",
            "$HOSTNAME": "%N",
            "$USER": "%u",
            "$TASK_ID": "%a" if is_array else "undefined",
        },
        "lsf": {"%J": "%A", "%I": "%a", "%H": "%N"},
        "slurm": {
            **{token: token for token in ("%A", "%a", "%j", "%N", "%u", "%x", "%%")},
            "%J": "%j",
            "%n": "0",
            "%t": "0",
            "%s": "batch",
        },
        "loadleveler": {"$(jobid)": shared_id, "$(cluster)": shared_id, "$(job_name)": "%x"},
    }[setting.dialect]
