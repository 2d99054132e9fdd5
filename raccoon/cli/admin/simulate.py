"""raccoon simulate: replay a workload trace through the scheduler."""

import argparse
import contextlib
import os
import sys
import typing
from collections.abc import Iterator
from pathlib import Path

from raccoon.cli.command import Parser, positive, print_json, say
from raccoon.cli.table import print_fields, print_table
from raccoon.config.loading import read_settings
from raccoon.config.schema import Settings
from raccoon.model.errors import RaccoonError
from raccoon.model.job import Job
from raccoon.model.node import Node
from raccoon.model.rules import StartRules
from raccoon.model.states import State
from raccoon.model.text import counted
from raccoon.model.units import format_duration
from raccoon.policy.engine import SitePolicy
from raccoon.policy.site import Site
from raccoon.policy.tally import Portion, Tally
from raccoon.sched.cluster import Cluster
from raccoon.sched.line import Policy
from raccoon.sched.scheduler import Scheduler
from raccoon.sched.simulation import Arrival, Simulation, Summary, arrivals_of, summarise
from raccoon.sched.swf import Trace, read_trace

_ORDERS = typing.get_args(Settings.model_fields["order"].annotation)


def build_parser() -> Parser:
    parser = Parser(
        "raccoon simulate",
        "Replay a trace in the Standard Workload Format through the built-in scheduler, on a simulated clock.",
        [
            "raccoon simulate KTH-SP2-1996.swf.gz",
            "raccoon simulate last-year.swf --order fifo --backfill easy --svg easy.svg",
            "raccoon simulate last-year.swf --settings proposed.yaml --json",
        ],
    )
    parser.add_argument("trace", metavar="TRACE", help="the trace, plain or gzipped")
    parser.add_argument("--order", choices=_ORDERS, help="the order of waiting jobs (default: balanced)")
    parser.add_argument("--backfill", choices=("easy", "none"), help="whether jobs start out of turn (default: easy)")
    parser.add_argument("--settings", metavar="FILE", help="take the policy, and any nodes, from a settings file")
    parser.add_argument("--processors", type=positive, metavar="N", help="the machine's size (default: the trace's)")
    parser.add_argument("--svg", metavar="FILE", help="draw utilisation and waits")
    parser.add_json()
    return parser


def execute(options: argparse.Namespace) -> int:
    settings, trace = _settings(options), read_trace(options.trace)
    if options.svg and not os.access(os.path.dirname(options.svg) or ".", os.W_OK):
        raise RaccoonError(f"cannot write {options.svg}: its folder is missing or not writable")
    nodes = _nodes(settings, trace, options.processors)
    processors = sum(node.cpus for node in nodes.values())
    site = settings.site()
    if "pool" in nodes:
        site = site._replace(queues={name: queue._replace(nodes=None) for name, queue in site.queues.items()})
    arrivals = [one for one in arrivals_of(trace, site) if one.job.request.processors <= processors]
    if trace.unusable:
        say(f"left out {counted(trace.unusable, 'job')} without a run time, a size or a time limit")
    if too_large := len(trace.records) - len(arrivals):
        say(f"left out {counted(too_large, 'job')} larger than the machine's {counted(processors, 'processor')}")

    policy = Policy(settings.order, settings.backfill == "easy", settings.max_reservations)
    rules = StartRules()
    scheduler, site_policy = Scheduler(Cluster(nodes, rules), policy), SitePolicy(rules)
    site_policy.configure(site, scheduler.order, lambda: nodes)
    arrivals = _admitted(site_policy, arrivals)
    simulation, tallies = Simulation(scheduler, site_policy), _tallies(site)
    simulation.on_change += [tally.observe for tally in tallies.values()]
    with _progress(simulation, len(arrivals)):
        runs = simulation.run(arrivals)
    if not runs:
        raise RaccoonError(f"{options.trace} has no job that can be replayed")
    if stuck := len(arrivals) - len(runs):
        say(f"{counted(stuck, 'job')} never started, for want of nodes in their queue or under a cap of 0")
    summary, portions = summarise(runs, processors), {key: tally.portions() for key, tally in tallies.items()}
    if options.svg:
        from raccoon.sched.chart import draw  # lxml is slow to import

        title = f"{os.path.basename(options.trace)}: order {settings.order}, backfill {settings.backfill}"
        Path(options.svg).write_bytes(draw(runs, processors, title))
    if options.json:
        tables = {key: [portion._asdict() for portion in table] for key, table in portions.items()}
        print_json(summary._asdict() | {"processors": processors} | tables)
    else:
        _print(summary, processors)
        for key, table in portions.items():
            _print_portions("FACILITY" if key == "facilities" else "PROJECT", table)
    return 0


def _admitted(site_policy: SitePolicy, arrivals: list[Arrival]) -> list[Arrival]:
    admitted, refusals = [], []
    for job, run_seconds in arrivals:
        request, faults, _ = site_policy.admit(job.owner, job.request)
        if faults:
            refusals.append(faults[0])
        else:
            admitted.append(Arrival(job._replace(request=request), run_seconds))
    if refusals:
        say(f"left out {counted(len(refusals), 'job')} that the settings refuse; the first: {refusals[0]}")
    return admitted


def _tallies(site: Site) -> dict[str, Tally]:
    tallies = {}
    if site.facilities:
        tallies["facilities"] = Tally(lambda job: "".join(site.project(job.request.project).facility[:1]))
    if site.projects:
        tallies["projects"] = Tally(lambda job: job.request.project)
    return tallies


def _settings(options: argparse.Namespace) -> Settings:
    if options.settings and not os.path.exists(options.settings):
        raise RaccoonError(f"there is no settings file {options.settings}")
    settings = read_settings(Path(options.settings)) if options.settings else Settings()
    flags = {key: value for key in ("order", "backfill") if (value := getattr(options, key))}
    return settings.model_copy(update=flags)


def _nodes(settings: Settings, trace: Trace, processors: int | None) -> dict[str, Node]:
    """The settings' nodes if their sizes are all given; otherwise one pool."""
    if not processors and settings.nodes and all(entry.cpus for entry in settings.nodes):
        listed = ((name, entry) for entry in settings.nodes for name in entry.names)
        return {
            name: Node(name, number, entry.cpus or 0, properties=frozenset(entry.properties))
            for number, (name, entry) in enumerate(listed)
        }
    largest = max((record.processors for record in trace.records), default=1)
    if not processors and not trace.processors and trace.records:
        say(
            f"the trace does not give the machine's size, so it is that of the largest job, {largest}; see --processors"
        )
    return {"pool": Node("pool", 0, processors or trace.processors or largest)}


@contextlib.contextmanager
def _progress(simulation: Simulation, total: int) -> Iterator[None]:
    if not sys.stderr.isatty():
        yield
        return
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True) as progress:
        task = progress.add_task("replaying", total=total)

        def advance(job: Job, now: float) -> None:
            if job.state is State.COMPLETED:
                progress.advance(task)

        simulation.on_change.append(advance)
        yield


def _print(summary: Summary, processors: int) -> None:
    print_fields(
        [
            ("Jobs", f"{summary.jobs:,} on {counted(processors, 'processor')}"),
            ("Mean wait", f"{summary.mean_wait_seconds:,.0f} s ({format_duration(summary.mean_wait_seconds)})"),
            ("Worst wait", f"{summary.max_wait_seconds:,.0f} s ({format_duration(summary.max_wait_seconds)})"),
            ("Mean bounded slowdown", f"{summary.mean_bounded_slowdown:,.1f}"),
            ("Utilisation", f"{summary.utilisation:.1%}"),
        ]
    )


def _print_portions(heading: str, portions: list[Portion]) -> None:
    rows = (
        (name, f"{jobs:,}", f"{hours:,.0f}", None if share is None else f"{share:.1%}", format_duration(wait))
        for name, jobs, hours, share, wait in portions
    )
    print()
    print_table([heading, "JOBS", "HOURS", "CONTESTED SHARE", "MEAN WAIT"], rows)
