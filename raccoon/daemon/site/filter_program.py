"""Running the site's filter program on one request. This waits, so it belongs to none of the daemon's three threads."""

import contextlib
import json
import logging
import os
import select
import signal
import subprocess
import tempfile
import time
from typing import Any, Literal

import pydantic

from raccoon.config.policy import Filter
from raccoon.daemon.api.fields import RequestFields, Struct, Text
from raccoon.model.job import Owner
from raccoon.model.job_lists import format_array
from raccoon.model.request import JobRequest
from raccoon.model.units import format_size
from raccoon.policy.admission import Admission

MAX_ANSWER_BYTES = 1024 * 1024
log = logging.getLogger(__name__)


class Answer(Struct):
    action: Literal["accept", "refuse"]
    message: Text = ""
    changes: RequestFields = RequestFields()


class _Failure(Exception):
    pass


def consult(settings: Filter, owner: Owner, asked: JobRequest, completed: JobRequest) -> Admission:
    """The program sees `completed`. Its changes are made to `asked`, so that a new queue brings its own defaults."""
    try:
        answer = _read(_run(settings, _question(owner, completed)))
    except _Failure as failure:
        log.error("the filter %s failed on a job of %s: %s", settings.program, owner.user, failure)
        if settings.on_failure == "accept":
            return Admission(asked)
        return Admission(asked, (f"the site's filter failed: {failure}; try again, or tell an administrator",))
    if answer.action == "refuse":
        return Admission(asked, (f"the site's filter refused the job: {answer.message or 'it gave no reason'}",))
    given, wanted = answer.changes.model_fields_set, answer.changes.applied_to(completed)
    notices = [answer.message] if answer.message else []
    if changed := sorted(key for key in given if getattr(wanted, key, None) != getattr(completed, key, None)):
        notices.insert(0, f"the site's filter changed the job's {', '.join(changed)}")
    # A new node specification brings its own number of processors.
    if "nodespec" in changed and wanted.nodespec:
        asked = asked._replace(processors=0)
    return Admission(answer.changes.applied_to(asked), (), tuple(notices))


def _question(owner: Owner, request: JobRequest) -> bytes:
    job: dict[str, Any] = {
        key: getattr(request, key) for key in JobRequest._fields if key in RequestFields.model_fields
    }
    job |= {
        "nodespec": request.nodespec and request.nodespec.text,
        "resources": dict(request.resources),
        "dependencies": [{"type": kind, "jobs": jobs} for kind, jobs in request.dependencies],
    }
    about = {"user": owner.user, "uid": owner.uid, "group": owner.group, "groups": owner.groups}
    fixed = {"program": request.program, "interactive": request.interactive}
    array = request.array and format_array(request.array)
    return json.dumps({"version": 1, **about, **fixed, "array": array, "job": job}).encode() + b"\n"


def _run(settings: Filter, question: bytes) -> bytes:
    deadline = time.monotonic() + settings.timeout
    # A file, so that a program which never reads its input cannot block the writer.
    with tempfile.TemporaryFile() as source:
        source.write(question)
        source.seek(0)
        try:
            process = subprocess.Popen(
                [str(settings.program)], stdin=source, stdout=subprocess.PIPE, cwd="/", start_new_session=True
            )
        except OSError as error:
            raise _Failure(f"cannot run {settings.program}: {error.strerror}") from None
    with process:
        try:
            output = _output(process, deadline)
            status = process.wait(deadline - time.monotonic())
        except (TimeoutError, subprocess.TimeoutExpired):
            raise _Failure(f"it gave no answer in {settings.timeout:g} s") from None
        finally:
            if process.returncode is None:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
    if status:
        raise _Failure(f"it exited with status {status}" if status > 0 else f"it was killed by signal {-status}")
    return output


def _output(process: subprocess.Popen[bytes], deadline: float) -> bytes:
    assert process.stdout is not None
    poll, output = select.poll(), b""
    poll.register(process.stdout, select.POLLIN)
    while len(output) <= MAX_ANSWER_BYTES:
        if (left := deadline - time.monotonic()) <= 0 or not poll.poll(1000 * left):
            raise TimeoutError
        if not (chunk := os.read(process.stdout.fileno(), 65536)):
            return output
        output += chunk
    raise _Failure(f"its answer is over the limit of {format_size(MAX_ANSWER_BYTES)}")


def _read(output: bytes) -> Answer:
    try:
        answer = Answer.model_validate(json.loads(output))
    except pydantic.ValidationError as error:
        fault = error.errors(include_url=False)[0]
        where = ".".join(map(str, fault["loc"]))[:80] or "expected an object"
        raise _Failure(f"its answer is not valid: {where}: {fault['msg'].removeprefix('Value error, ')}") from None
    except (ValueError, RecursionError) as error:
        raise _Failure(f"its answer is not JSON: {error}") from None
    if "workdir" in answer.changes.model_fields_set and not answer.changes.workdir:
        raise _Failure("its answer is not valid: changes.workdir: it must be an absolute path")
    return answer
