"""The jobs that a script asks for, with the command line's flags laid over its directives."""

import os
import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from raccoon.cli.command import say
from raccoon.cli.job_options import Begin, settle_begin
from raccoon.cli.login_shell import login_shell
from raccoon.cli.script_file import ScriptFile
from raccoon.cli.shims import is_shim
from raccoon.client import caller, submission
from raccoon.model.errors import RaccoonError
from raccoon.model.nodespec import parse_nodespec
from raccoon.model.request import MAX_SCRIPT_BYTES
from raccoon.model.text import to_bytes
from raccoon.model.units import format_size
from raccoon.scripts import body
from raccoon.scripts.reading import read_script
from raccoon.scripts.step import COMMAND_LINE, Note, Reading, Step
from raccoon.scripts.variables import at_submission

if TYPE_CHECKING:
    from raccoon.client.connection import Connection

_MOST_NOTES = 40
_SHELL_SUFFIXES = (".sh", ".bash")


class ScriptJobs:
    """Reading refuses a script with faults, and says what else there is to say unless `quiet`."""

    def __init__(
        self,
        file: ScriptFile,
        argv: Sequence[str],
        flags: Mapping[str, Any],
        quiet: bool,
        qsub_flags: Sequence[tuple[str, str]] | None = None,
    ) -> None:
        self._file, self._argv, self._flags, self._quiet = file, argv, flags, quiet
        self._text = body.as_unix_text(file.content)
        self._reading = Reading(file.path, time.time(), caller.own_environment(), qsub_flags)
        self._said: set[Note] = set()
        self.dialect, self.steps = read_script(self._text, self._reading)
        # Without directives, only a file that says what it is counts as a script.
        says_so = self._text.startswith("#!") or file.path.lower().endswith(_SHELL_SUFFIXES) or file.is_executable
        is_whole = len(file.content) <= MAX_SCRIPT_BYTES
        self.is_script = bool(self.dialect) or (
            says_so and not file.is_shadowed and (is_whole or not file.is_executable)
        )
        if not self.is_script:
            return
        if not is_whole:
            limit = format_size(MAX_SCRIPT_BYTES)
            raise RaccoonError(f"{argv[0]} is over the limit of {limit} for a script; keep its data in another file")
        self._fields = [self._with_flags(step) for step in self.steps]
        self._report()

    def understood(self, index: int) -> dict[str, Any]:
        """One step's fields as they were written, with no defaults."""
        step = self.steps[index]
        return self._fields[index] | step.stated | {"dialect": self.dialect or None, "argv": self._command(step)}

    def prepare(
        self, connection: "Connection", variables: Mapping[str, str], index: int, earlier_ids: Sequence[str]
    ) -> dict[str, Any]:
        """The struct that submits one step. `variables` are set on top of all others."""
        step, fields, folder = self.steps[index], self._fields[index], caller.current_folder()
        environment = dict(self._reading.environment)
        environment |= at_submission(self.dialect, folder, os.uname().nodename, environment)
        environment |= step.variables | dict(variables)
        if self.dialect:
            from raccoon.scripts.translation import Setting, translate  # a plain script starts sooner without it

            step_ids = {earlier.name: job_id for earlier, job_id in zip(self.steps, earlier_ids, strict=False)}
            fields = translate(step, fields, self._flags, Setting(self.dialect, folder, environment, step_ids))
            if self.dialect == "pbs" and "workdir" in step.fields:
                # Or the usual `cd $PBS_O_WORKDIR` would undo the script's own -d or -w.
                environment["PBS_O_WORKDIR"] = os.path.normpath(os.path.join(folder, fields["workdir"]))
            self._keep_counted_resources(connection, step, fields)
        if not step.command:
            fields = fields | {"script": os.fsdecode(to_bytes(self._copy(step)))}
        fields = fields | {"own_variables": [*step.own_variables, *variables]}
        self._report()
        return submission.prepare(self._command(step), environment, settle_begin(fields, self._quiet))

    def _command(self, step: Step) -> list[str]:
        return [*(step.command or [self._file.path]), *(self._argv[1:] or step.arguments)]

    def _with_flags(self, step: Step) -> dict[str, Any]:
        fields, flags = dict(step.fields), self._flags
        if "begin" in fields:
            fields["begin"] = Begin(*fields["begin"])
        if "processors" in flags or "nodespec" in flags:
            self._drop_size(step, fields)
        _remove(step.stated, *flags.keys() - {"processors"})
        if {"oe": "stderr", "eo": "stdout"}.get(fields.get("join", "")) in flags:
            del fields["join"]
        if "resources" in fields and "resources" in flags:
            return fields | dict(flags) | {"resources": fields["resources"] | flags["resources"]}
        return fields | dict(flags)

    def _drop_size(self, step: Step, fields: dict[str, Any]) -> None:
        flags, spec = self._flags, fields.get("nodespec")
        if "nodespec" not in flags and spec:
            if parse_nodespec(spec).total_processors == flags["processors"]:
                return
            self._reading.warn(f"-p takes the place of the script's nodes, {spec[:80]}", step.size.line)
        _remove(fields, "processors", "nodespec")
        _remove(step.stated, "processors", "nodes", "ppn")
        groups = parse_nodespec(flags["nodespec"]).groups if "nodespec" in flags else ()
        sizes = [group.ppn for group in groups] or [flags["processors"]]
        if any(size % fields.get("cpus_per_task", 1) for size in sizes):
            del fields["cpus_per_task"]

    def _keep_counted_resources(self, connection: "Connection", step: Step, fields: dict[str, Any]) -> None:
        """Whether `matlab=1` means anything depends on the site."""
        if names := fields.get("resources", {}).keys() - self._flags.get("resources", {}).keys():
            unknown = names - connection.call("resources").keys()
            fields["resources"] = {name: amount for name, amount in fields["resources"].items() if name not in unknown}
            for name in unknown:
                self._reading.warn(f"this site does not count {name}, so it is ignored", step.lines[f"resource {name}"])

    def _copy(self, step: Step) -> str:
        text, warn = self._text, self._reading.warn
        if to_bytes(text).count(b"\r") != self._file.content.count(b"\r"):
            warn(f"{self._argv[0]} has Windows or Mac line ends, so a converted copy runs", COMMAND_LINE)
        if self.dialect or not self._file.is_executable:
            text = body.with_interpreter(text, step.shell, login_shell(), shell_wins=self.dialect == "sge")
        if (interpreter := body.interpreter_of(text)) and not os.path.exists(interpreter):
            warn(f"the job fails unless its interpreter {interpreter[:80]} is on the nodes; it is not here", 1)
        if (line := body.line_calling_srun(text)) and not _has_srun_shim():
            warn(
                "srun is Slurm's; use mpirun or bpsh, or put the look-alike from `raccoon shims DIR` on your PATH", line
            )
        return text

    def _report(self) -> None:
        warnings = set(self._reading.warnings) - self._said
        self._said |= warnings
        if warnings and not self._quiet:
            say(self._listed(warnings, "warning: "))
        if self._reading.errors:
            raise RaccoonError(self._listed(set(self._reading.errors), ""))

    def _listed(self, notes: set[Note], label: str) -> str:
        lines = [
            f"{self._argv[0]}, line {line}: {label}{text}" if line != COMMAND_LINE else f"{label}{text}"
            for line, text in sorted(notes)[:_MOST_NOTES]
        ]
        if len(notes) > _MOST_NOTES:
            lines.append(f"and {len(notes) - _MOST_NOTES:,} more")
        return "\n".join(lines)


def _has_srun_shim() -> bool:
    import shutil  # slow to import, and seldom needed

    return is_shim(shutil.which("srun"))


def _remove(fields: dict[str, Any], *keys: str) -> None:
    for key in keys:
        fields.pop(key, None)
