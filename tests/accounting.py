"""Accounting lines made up for tests, and an instance's own logs."""

import collections

from raccoon.accounting.records import parse_record

ENDED = {
    "user": "ann",
    "group": "physics",
    "account": "optics",
    "jobname": "lens",
    "queue": "batch",
    "ctime": 1741000000,
    "qtime": 1741000000,
    "start": 1741000600,
    "exec_host": "n0/0-1+n1/0-1",
    "Resource_List.nodes": "2:ppn=2",
    "Resource_List.walltime": "02:00:00",
    "end": 1741004200,
    "Exit_status": 0,
    "resources_used.cput": "03:00:00",
    "resources_used.mem": "2048kb",
    "resources_used.walltime": "01:00:00",
}


def ended(job_id="1.head", kind="E", stamp="03/03/2025 12:16:40", **changes):
    """Four processors for an hour, three of them busy, after a wait of ten minutes. None takes a field away."""
    fields = " ".join(f"{key}={value}" for key, value in (ENDED | changes).items() if value is not None)
    return f"{stamp};{kind};{job_id};{fields}"


def log_lines(site):
    return site.run("sh", "-c", f"cat {site.home}/logs/accounting/*", status=None).stdout.splitlines()


def types_by_job(lines):
    """Such as {"1": "QSE", "2[1]": "QD"}."""
    types = collections.defaultdict(str)
    for record in map(parse_record, lines):
        types[record.id.partition(".")[0]] += record.type
    return dict(types)
