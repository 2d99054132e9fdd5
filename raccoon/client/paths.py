"""Looking for a job's program and folders as its user, so that the daemon never has to. Internal."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

from raccoon.model.output import has_placeholder


def missing_paths(fields: Mapping[str, Any], search_path: str) -> Iterator[str]:
    """One sentence for each path that would make the job fail."""
    workdir = fields["workdir"]
    if problem := _folder_problem(workdir, os.X_OK):
        yield f"the working directory {workdir} {problem}"
        return
    if "script" not in fields and fields["argv"]:
        yield from _program_problems(fields["argv"][0], workdir, search_path)
    if not fields.get("interactive"):
        base = fields.get("output_folder") or workdir
        streams = {"oe": ["stdout"], "eo": ["stderr"]}.get(fields.get("join", ""), ["stdout", "stderr"])
        problems = (_output_problem(base, fields.get(stream, "")) for stream in streams)
        yield from dict.fromkeys(filter(None, problems))


def missing_step_program(fields: Mapping[str, Any], search_path: str) -> list[str]:
    """What bpsh is to run, if it is not here. Its first word may be a list of nodes, so either of two may be it."""
    name, *words = fields["argv"][:3] or [""]
    if os.path.basename(name) != "bpsh" or not words or words[0].startswith("-"):
        return []
    problems = [list(_program_problems(word, fields["workdir"], search_path)) for word in words]
    return problems[-1 if words[0][:1].isdigit() else 0] if all(problems) else []


def missing_new_folders(changes: Mapping[str, Any]) -> Iterator[str]:
    """For an altered job, whose other paths and whose user may not be this process's."""
    folders = [changes.get("workdir"), changes.get("output_folder")]
    folders += [os.path.dirname(path) for key in ("stdout", "stderr") if os.path.isabs(path := changes.get(key, ""))]
    for folder in filter(None, folders):
        if not has_placeholder(folder) and _folder_problem(folder, os.F_OK) in ("does not exist", "is not a folder"):
            yield f"there is no folder {folder}"


def _folder_problem(path: str, access: int) -> str | None:
    try:
        os.stat(os.path.join(path, "."))
    except FileNotFoundError:
        return "does not exist"
    except NotADirectoryError:
        return "is not a folder"
    except OSError as error:
        return f"cannot be entered ({error.strerror})"
    return None if os.access(path, access) else "is not writable by you"


def _output_problem(base: str, pattern: str) -> str | None:
    path = os.path.join(base, pattern)
    if os.path.exists(path) and not os.path.isdir(path):
        return None if os.access(path, os.W_OK) else f"the output file {path} is not writable by you"
    folder = os.path.dirname(path)
    if has_placeholder(os.path.dirname(pattern)):
        return None
    problem = _folder_problem(folder, os.W_OK | os.X_OK)
    return problem and f"the output folder {folder} {problem}"


def _program_problems(program: str, workdir: str, search_path: str) -> Iterator[str]:
    if "/" in program:
        path = os.path.join(workdir, program)
        if not os.path.exists(path):
            yield f"the program {os.path.normpath(path)} does not exist"
        elif os.path.isdir(path):
            yield f"the program {program} is a folder"
        elif not os.access(path, os.X_OK):
            yield f"the program {program} is not executable (try `chmod +x`)"
        return
    candidates = (os.path.join(workdir, folder, program) for folder in search_path.split(os.pathsep))
    if not any(os.path.isfile(path) and os.access(path, os.X_OK) for path in candidates):
        advice = ""
        if os.path.isfile(os.path.join(workdir, program)):
            advice = f" (try ./{program})"
        elif " " in program:
            advice = " (leave out the quotes, or put `sh -c` before them)"
        yield f"the program {program!r} is not on your PATH{advice}"
