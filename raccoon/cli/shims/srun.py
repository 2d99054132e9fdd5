"""srun: inside a job, start one copy of a command for each task."""

import argparse
import itertools
import os
import re
import sys
from collections import Counter

from raccoon.cli import node_lists
from raccoon.cli.command import Parser, positive, run, say, typed
from raccoon.cli.remote_command import exit_as, launch_here, run_on
from raccoon.model.allocation import Place
from raccoon.model.errors import RaccoonError
from raccoon.remote.output import Layout
from raccoon.scripts.slurm import parse_hosts

_IGNORED_WITH_VALUE = (
    "-A --account -G --gpus -J --job-name -m --distribution -p --partition -t --time --cpu-bind --cpu_bind --export "
    "--gpu-bind --gpus-per-node --gpus-per-task --gres --hint --mem --mem-bind --mem-per-cpu --mpi --threads-per-core "
    "-C --constraint -q --qos -W --wait -o --output -e --error --ntasks-per-core --ntasks-per-socket --cpus-per-gpu "
    "--mem-per-gpu --cpu-freq --jobid --network --signal"
)
_IGNORED_SWITCHES = (
    "-K -K0 -K1 --kill-on-bad-exit -k --no-kill -u --unbuffered -v --verbose -Q --quiet --exact --exclusive --overlap "
    "--pty --propagate --resv-ports"
)


def build_parser() -> Parser:
    parser = Parser(
        "srun",
        "Inside a job, start one copy of a command for each task. Start an MPI program with mpirun instead.",
        ["srun hostname", "srun -n 2 --label ./worker", "srun --ntasks-per-node 1 mkdir -p /tmp/scratch"],
        usage="srun [options] command [args]",
    )
    add = parser.add_argument
    add("-n", "--ntasks", type=positive, metavar="N", help="how many copies (default: the job's tasks)")
    add("-N", "--nodes", type=positive, metavar="N", help="use only the job's first N nodes")
    add("-w", "--nodelist", type=typed(parse_hosts), metavar="NODES", help="use only these of the job's nodes")
    add("-c", "--cpus-per-task", type=positive, metavar="N", help="processors for each copy")
    add("--ntasks-per-node", "--tasks-per-node", type=positive, metavar="N", help="the most copies on a node")
    add("-l", "--label", action="store_true", help="put the task's number before each line")
    for flag in _IGNORED_WITH_VALUE.split():
        add(flag, dest="ignored", action="append", type=f"{flag} {{}}".format, help=argparse.SUPPRESS)
    for flag in _IGNORED_SWITCHES.split():
        add(flag, dest="ignored", action="append_const", const=flag, help=argparse.SUPPRESS)
    add("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    return parser


def _start() -> int:
    parser = build_parser()
    # --kill-on-bad-exit may have a value, which argparse could not tell from the command.
    options = parser.read([re.sub("^(--kill-on-bad-exit)=[01]$", r"\1", word) for word in sys.argv[1:]])
    command = options.command[options.command[:1] == ["--"] :]
    if not command:
        parser.error("name a command")
    if (job := node_lists.own_allocation()) is None:
        raise RaccoonError("this look-alike works only inside a job; get one with cmsubmit, or `cmsubmit -I`")
    if options.ignored:
        say(f"warning: ignoring {', '.join(options.ignored)}")
    tasks = _tasks_by_node(options)
    by_name = {place.name: place for place in job.places}
    places: list[Place] = []
    variables = []
    shared = {"SLURM_NTASKS": tasks.total(), "SLURM_NPROCS": tasks.total(), "SLURM_STEP_NUM_NODES": len(tasks)}
    for node_id, (name, count) in enumerate(tasks.items()):
        for local_id in range(count):
            own = {"SLURM_PROCID": len(places), "SLURM_LOCALID": local_id, "SLURM_NODEID": node_id}
            variables.append({key: str(value) for key, value in (shared | own | {"SLURMD_NODENAME": name}).items()})
            # The number is what a label shows.
            places.append(by_name[name]._replace(number=len(places)))
    layout = Layout(whole_lines=True, prefix=options.label)
    return exit_as(run_on(job, places, launch_here(command), layout, variables=variables))


def _tasks_by_node(options: argparse.Namespace) -> Counter[str]:
    with open(os.environ["RACCOON_NODEFILE"]) as file:
        cpus = Counter(file.read().split())
    if options.nodelist:
        if others := [name for name in options.nodelist if name not in cpus]:
            raise RaccoonError(f"{others[0]} is not one of the job's nodes; $SLURM_JOB_NODELIST has them")
        cpus = Counter({name: cpus[name] for name in options.nodelist})
    if (options.nodes or 0) > len(cpus):
        raise RaccoonError(f"-N {options.nodes} is more than the job's {len(cpus)} nodes")
    inherited = os.environ.get("SLURM_CPUS_PER_TASK", "")
    each = options.cpus_per_task or (int(inherited) if inherited.isdecimal() else 0) or 1
    room = {name: min(count // each, options.ntasks_per_node or count) for name, count in cpus.items()}
    slots = [[name] * count for name, count in list(room.items())[: options.nodes]]
    # One on each node in turn, so that few tasks are spread over all the nodes asked for.
    dealt = [name for turn in itertools.zip_longest(*slots) for name in turn if name]
    if not 0 < (wanted := options.ntasks or len(dealt)) <= len(dealt):
        raise RaccoonError(f"the job has room for {len(dealt)} such tasks, not {wanted or 1}; ask for more processors")
    return Counter(dealt[:wanted])


def main() -> None:
    run(_start)
