"""Requests and owners as the JSON that the database holds. Escaped to ASCII, it carries bytes that are not UTF-8."""

import functools
import json

from raccoon.model.job import Owner
from raccoon.model.nodespec import parse_nodespec
from raccoon.model.request import Array, Dependency, JobRequest


def encode_request(request: JobRequest) -> str:
    fields = request._asdict()
    fields["nodespec"] = request.nodespec and request.nodespec.text
    defaults = JobRequest._field_defaults
    return json.dumps({key: value for key, value in fields.items() if value != defaults[key]})


_decode_json = json.JSONDecoder().raw_decode  # a third quicker than `loads`, and a restart reads every request
# The caches make like jobs share one value, which saves both time and memory in a long queue.
_decode_nodespec = functools.lru_cache(maxsize=4096)(parse_nodespec)


@functools.lru_cache(maxsize=4096)
def decode_request(text: str) -> JobRequest:
    fields, _ = _decode_json(text)
    if "nodespec" in fields:
        fields["nodespec"] = _decode_nodespec(fields["nodespec"])
    if "array" in fields:
        ranges, max_running = fields["array"]
        fields["array"] = Array(tuple(map(tuple, ranges)), max_running)
    if "dependencies" in fields:
        fields["dependencies"] = tuple(Dependency(kind, tuple(jobs)) for kind, jobs in fields["dependencies"])
    if "resources" in fields:
        fields["resources"] = tuple(map(tuple, fields["resources"]))
    for key in fields.keys() & {"mail_events", "avoided_nodes"}:
        fields[key] = tuple(fields[key])
    return JobRequest(**fields)


def encode_owner(owner: Owner) -> str:
    return json.dumps(owner._asdict())


@functools.lru_cache(maxsize=4096)
def decode_owner(text: str) -> Owner:
    fields = json.loads(text)
    return Owner(**fields | {"groups": tuple(fields["groups"])})
