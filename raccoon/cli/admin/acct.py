"""raccoon acct: reports from the instance's history, or from PBS and TORQUE accounting logs."""

import argparse
import contextlib
import json
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, date, datetime
from typing import Any

from raccoon.accounting import reports, row_formats
from raccoon.accounting.logs import Entry, LogReader, log_files
from raccoon.accounting.records import for_each_task, parse_record
from raccoon.accounting.runs import RUN_TYPES, project_of, run_of
from raccoon.cli.command import REFUSED, Parser, connect, say
from raccoon.client.connection import Connection

_FILTERS = ("user", "group", "project", "queue")
_DAY_SECONDS = 86400


def _period(text: str) -> str:
    with contextlib.suppress(ValueError):
        if re.fullmatch(r"[0-9]{4}(-[0-9]{2}){0,2}", text) and _first_day(text):
            return text
    raise argparse.ArgumentTypeError(f"{text[:40]!r} is not a date; write it as 2025-03-31, 2025-03 or 2025")


def _first_day(period: str) -> date:
    return date.fromisoformat(f"{period}-01-01"[:10])


def build_parser() -> Parser:
    parser = Parser(
        "raccoon acct",
        "Report on the jobs that have run: their waits, processor-hours and efficiency.",
        [
            "raccoon acct --user ann --since 2025-03",
            "raccoon acct --by project --since 2025 --format csv > projects.csv",
            "raccoon acct --by month --from /var/spool/torque/server_priv/accounting",
            "raccoon acct --format swf > past.swf && raccoon simulate past.swf",
        ],
    )
    add = parser.add_argument
    add("--from", dest="logs", nargs="+", action="extend", metavar="FILE", help="PBS logs, folders of them, or -")
    add("--by", choices=("job", *reports.GROUPINGS, "record"), help="what a row is (default: job; for xml, record)")
    add("--format", choices=("table", "json", "csv", "xml", "swf"), default="table", help="default: table")
    add("--json", dest="format", action="store_const", const="json", help="the same as --format json")
    add("--since", type=_period, metavar="DATE", help="from this day, month or year on, such as 2025-03")
    add("--until", type=_period, metavar="DATE", help="up to the end of this day, month or year")
    for name in _FILTERS:
        add(f"--{name}", action="extend", type=lambda text: text.split(","), metavar="NAME", help=f"only these {name}s")
    add("--schema", action="store_true", help="print the schema of the XML, and nothing else")
    return parser


def execute(options: argparse.Namespace) -> int:
    if options.schema:
        from raccoon.accounting.xml import SCHEMA

        sys.stdout.buffer.write(SCHEMA.read_bytes())
        return 0
    options.by = options.by or ("record" if options.format == "xml" else "job")
    _check(options)
    files = log_files(options.logs or ())
    size = sum(os.path.getsize(file) for file in files if os.path.isfile(file))
    with contextlib.ExitStack() as bar:
        # A bar would be torn by rows that go to the same terminal as they come.
        shown = sys.stderr.isatty() and (options.by in reports.GROUPINGS or not sys.stdout.isatty())
        advance = bar.enter_context(_progress(size or None)) if shown else lambda _: None
        reader = LogReader(say, advance)
        if files:
            entries, nodes = reader.read(files), []
        else:
            connection = connect()
            entries, nodes = _history(connection, options), connection.call("nodes")
        _write(options, _then(_selected(entries, options), bar.close), nodes, reader)
    return REFUSED if reader.failed_files else 0


def _check(options: argparse.Namespace) -> None:
    allowed = {"xml": ("record", "job"), "swf": ("job",)}.get(options.format, (options.by,))
    if options.by not in allowed:
        build_parser().error(f"{options.format} has no form for --by {options.by}; leave that out, or use csv or json")
    if options.since and options.until and options.since[: len(options.until)] > options.until:
        build_parser().error(f"--since {options.since} is later than --until {options.until}")


@contextlib.contextmanager
def _progress(total_bytes: int | None) -> Iterator[Callable[[int], None]]:
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as progress:
        task = progress.add_task("Reading", total=total_bytes)
        yield lambda count: progress.advance(task, count)


def _then(entries: Iterable[Entry], finish: Callable[[], None]) -> Iterator[Entry]:
    yield from entries
    finish()


def _history(connection: Connection, options: argparse.Namespace) -> Iterator[Entry]:
    """At least the period asked for: its records bear the daemon's local time, in a zone that is not known here."""

    def start_of(period: str) -> float:
        return datetime.combine(_first_day(period), datetime.min.time(), UTC).timestamp()

    last = options.until or "9999"
    until = start_of(last) + _DAY_SECONDS * (1 + {4: 366, 7: 31, 10: 1}[len(last)])
    after = [start_of(options.since or "1970") - _DAY_SECONDS, 0]
    while after:
        page = json.loads(
            connection.call("accounting_page", after, until, None if options.by == "record" else RUN_TYPES)
        )
        for line, tasks in page["rows"]:
            for record in map(parse_record, for_each_task(line, tasks)):
                yield Entry(None, None, record, run_of(record))
        after = page["next"]


def _selected(entries: Iterable[Entry], options: argparse.Namespace) -> Iterator[Entry]:
    since, until = options.since or "", options.until or ""
    wanted = {name: set(names) for name in _FILTERS if (names := getattr(options, name))}
    for entry in entries:
        record = entry.record
        if (entry.run is None and options.by != "record") or record.time < since or record.time[: len(until)] > until:
            continue
        if all((project_of(record) if key == "project" else record.fields.get(key)) in wanted[key] for key in wanted):
            yield entry


def _write(options: argparse.Namespace, entries: Iterable[Entry], nodes: list[Any], reader: LogReader) -> None:
    runs = (entry.run for entry in entries if entry.run)
    if options.format == "xml":
        from raccoon.accounting.xml import write_xml

        properties = {word for node in nodes for word in node["properties"]}
        write_xml(sys.stdout.buffer, (entry.record for entry in entries), properties)
        return
    if options.format == "swf":
        from raccoon.accounting.swf import write_swf

        write_swf(sys.stdout, runs, sum(node["cpus"] or 0 for node in nodes))
        return
    rows: Iterable[reports.Row]
    keys: tuple[str, ...]
    if options.by == "record":
        keys, rows = reports.RECORD_KEYS, reports.record_rows(entries)
    elif options.by == "job":
        keys, rows = reports.JOB_KEYS, reports.job_rows(runs)
    else:
        keys, rows = (options.by, *reports.TOTAL_KEYS), reports.total_rows(runs, options.by)
    if options.format == "json":
        row_formats.write_json(sys.stdout, options.by, rows, lambda: {"damaged_lines": reader.damaged_lines})
    elif options.format == "csv":
        row_formats.write_csv(sys.stdout, keys, rows)
    else:
        row_formats.write_table(sys.stdout, options.by, rows)
