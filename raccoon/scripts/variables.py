"""The variables and host files that a script expects from the system it was written for. Pure functions."""

import itertools
from collections.abc import Callable, Mapping

from raccoon.model.job import NO_TASK, Job
from raccoon.model.output import output_paths

Variables = dict[str, str]

_RANKS_FILE = "ranks"
_PE_FILE = "pe_hostfile"
_COPIED = ("HOME", "LOGNAME", "PATH", "SHELL", "MAIL", "TZ", "LANG")

# An MPI that sees another system's variables tries to ask that system for nodes and to launch through it.
_MPI_IGNORES_THEM = {
    "OMPI_MCA_ras": "^slurm,tm,gridengine,lsf,loadleveler",
    "OMPI_MCA_plm": "^slurm,tm,lsf",
    "PRTE_MCA_ras": "^slurm,pbs,gridengine,lsf",
    "PRTE_MCA_plm": "^slurm,tm,lsf",
    "HYDRA_RMK": "user",
}

# Every name that `_at_start` can give. The first is always there, so it marks a job of that kind.
_AT_START = {
    "pbs": "PBS_JOBID PBS_JOBNAME PBS_QUEUE PBS_O_QUEUE PBS_NODEFILE PBS_ENVIRONMENT PBS_NP PBS_NUM_NODES PBS_NUM_PPN "
    "PBS_WALLTIME PBS_NODENUM PBS_ARRAYID PBS_ARRAY_INDEX PBS_ARRAY_ID NCPUS",
    "sge": "SGE_TASK_ID SGE_TASK_FIRST SGE_TASK_LAST SGE_TASK_STEPSIZE JOB_ID JOB_NAME REQUEST QUEUE NSLOTS NHOSTS "
    "NQUEUES PE_HOSTFILE ENVIRONMENT RESTARTED SGE_CWD_PATH SGE_STDOUT_PATH SGE_STDERR_PATH",
    "lsf": "LSB_JOBID LSB_BATCH_JID LSB_JOBNAME LSB_JOBINDEX LSB_JOBINDEX_END LSB_JOBINDEX_STEP LSB_QUEUE LSB_HOSTS "
    "LSB_MCPU_HOSTS LSB_DJOB_NUMPROC LSB_MAX_NUM_PROCESSORS LSB_DJOB_HOSTFILE LSB_OUTPUTFILE LSB_ERRORFILE",
    "loadleveler": "LOADL_STEP_ID LOADL_JOB_NAME LOADL_STEP_CLASS LOADL_STEP_OWNER LOADL_STEP_INITDIR LOADL_STEP_OUT "
    "LOADL_STEP_ERR LOADL_PROCESSOR_LIST LOADL_HOSTFILE LOADL_TOTAL_TASKS LOADLBATCH",
    "slurm": "SLURM_JOB_ID SLURM_JOBID SLURM_JOB_NAME SLURM_JOB_USER SLURM_JOB_PARTITION SLURM_JOB_ACCOUNT "
    "SLURM_JOB_NODELIST SLURM_NODELIST SLURM_JOB_NUM_NODES SLURM_NNODES SLURM_NTASKS SLURM_NPROCS SLURM_CPUS_PER_TASK "
    "SLURM_CPUS_ON_NODE SLURM_JOB_CPUS_PER_NODE SLURM_TASKS_PER_NODE SLURM_NTASKS_PER_NODE SLURM_MEM_PER_NODE "
    "SLURM_MEM_PER_CPU SLURM_GPUS_ON_NODE SLURM_RESTART_COUNT SLURM_PROCID SLURM_LOCALID SLURM_NODEID SLURMD_NODENAME "
    "SLURM_ARRAY_JOB_ID SLURM_ARRAY_TASK_ID SLURM_ARRAY_TASK_COUNT SLURM_ARRAY_TASK_MIN SLURM_ARRAY_TASK_MAX "
    "SLURM_ARRAY_TASK_STEP",
}
# The kernel refuses to run a program with a variable much longer than this.
LONGEST_VALUE = 100_000


def at_submission(dialect: str, folder: str, host: str, environment: Mapping[str, str]) -> Variables:
    """What only the submitting process knows."""
    if dialect in ("pbs", "sge"):
        origin = {name: environment[name] for name in _COPIED if name in environment}
        origin |= {"WORKDIR": folder, "HOST": host}
        return {f"{dialect.upper()}_O_{name}": value for name, value in origin.items()}
    if dialect == "slurm":
        return {"SLURM_SUBMIT_DIR": folder, "SLURM_SUBMIT_HOST": host}
    return {"LS_SUBCWD": folder, "LSB_SUB_HOST": host} if dialect == "lsf" else {}


def with_foreign_variables(
    job: Job, environment: Mapping[str, str], path_of: Callable[[str], str]
) -> tuple[Variables, dict[str, str]]:
    """The submitted environment as a starting job should have it, and the files that it names.

    `path_of` gives the place of a file in the job's folder. An enclosing job's foreign variables are dropped.
    """
    dialect, stale = job.request.dialect, set()
    if "RACCOON_JOB_ID" in environment:
        for enclosing, text in _AT_START.items():
            if (names := text.split())[0] in environment:
                stale |= {*names, *_MPI_IGNORES_THEM}
                if enclosing != dialect:
                    stale |= {*at_submission(enclosing, "", "", dict.fromkeys(_COPIED, "")), "LOADL_STEP_NAME"}
        if dialect == "loadleveler":
            stale.discard("LOADL_STEP_NAME")
    kept = {name: value for name, value in environment.items() if name not in stale}
    if not dialect:
        return kept, {}
    own = {name: str(value) for name, value in _at_start(job, path_of).items() if value is not None}
    own = {name: value for name, value in own.items() if len(value) <= LONGEST_VALUE}
    files = {
        _RANKS_FILE: "".join(f"{node}\n" for node in _rank_nodes(job)),
        _PE_FILE: "".join(f"{s.node} {s.cpus} {job.request.queue}@{s.node} UNDEFINED\n" for s in job.shares),
    }
    return kept | _MPI_IGNORES_THEM | own, {name: text for name, text in files.items() if path_of(name) in own.values()}


def _at_start(job: Job, path_of: Callable[[str], str]) -> Mapping[str, object]:
    describe = {"pbs": _pbs, "sge": _grid_engine, "lsf": _lsf, "loadleveler": _loadleveler, "slurm": _slurm}
    dialect = job.request.dialect
    return describe[dialect](job, path_of(_PE_FILE if dialect == "sge" else _RANKS_FILE))


def _tasks_per_node(job: Job) -> list[int]:
    return [max(1, share.cpus // job.request.cpus_per_task) for share in job.shares]


def _rank_nodes(job: Job) -> list[str]:
    return [share.node for share, tasks in zip(job.shares, _tasks_per_node(job), strict=True) for _ in range(tasks)]


def _bracketed_id(job: Job) -> str:
    return job.id if job.task == NO_TASK else f"{job.number}[{job.task}]"


def _array_bounds(job: Job) -> tuple[int, int, int] | None:
    """The lowest index, the highest, and the step."""
    if job.request.array is None:
        return None
    ranges = job.request.array.ranges
    highest = max(last - (last - first) % step for first, last, step in ranges)
    return min(first for first, _, _ in ranges), highest, ranges[0][2] if len(ranges) == 1 else 1


def _pbs(job: Job, host_file: str) -> Mapping[str, object]:
    request = job.request
    index = None if job.task == NO_TASK else job.task
    return {
        "PBS_JOBID": _bracketed_id(job),
        "PBS_JOBNAME": request.name,
        "PBS_QUEUE": request.queue,
        "PBS_O_QUEUE": request.queue,
        "PBS_NODEFILE": host_file,
        "PBS_ENVIRONMENT": "PBS_INTERACTIVE" if request.interactive else "PBS_BATCH",
        "PBS_NP": request.processors,
        "PBS_NUM_NODES": len(job.shares),
        "PBS_NUM_PPN": job.shares[0].cpus,
        "PBS_WALLTIME": request.wall_seconds,
        "PBS_NODENUM": 0,
        "PBS_ARRAYID": index,
        "PBS_ARRAY_INDEX": index,
        "PBS_ARRAY_ID": None if index is None else f"{job.number}[]",
        "NCPUS": job.shares[0].cpus,
    }


def _grid_engine(job: Job, host_file: str) -> Mapping[str, object]:
    request = job.request
    first, last, step = _array_bounds(job) or ("undefined",) * 3
    stdout, stderr = output_paths(job)
    return {
        "SGE_TASK_ID": "undefined" if job.task == NO_TASK else job.task,
        "SGE_TASK_FIRST": first,
        "SGE_TASK_LAST": last,
        "SGE_TASK_STEPSIZE": step,
        "JOB_ID": job.number,
        "JOB_NAME": request.name,
        "REQUEST": request.name,
        "QUEUE": request.queue,
        "NSLOTS": request.processors,
        "NHOSTS": len(job.shares),
        "NQUEUES": len(job.shares),
        "PE_HOSTFILE": host_file,
        "ENVIRONMENT": "BATCH",
        "RESTARTED": int(job.runs > 1),
        "SGE_CWD_PATH": request.workdir,
        "SGE_STDOUT_PATH": stdout,
        "SGE_STDERR_PATH": stderr,
    }


def _lsf(job: Job, host_file: str) -> Mapping[str, object]:
    request = job.request
    _, last, step = _array_bounds(job) or (None,) * 3
    stdout, stderr = output_paths(job)
    return {
        "LSB_JOBID": job.number,
        "LSB_BATCH_JID": _bracketed_id(job),
        "LSB_JOBNAME": request.name + ("" if job.task == NO_TASK else f"[{job.task}]"),
        "LSB_JOBINDEX": max(job.task, 0),
        "LSB_JOBINDEX_END": last,
        "LSB_JOBINDEX_STEP": step,
        "LSB_QUEUE": request.queue,
        "LSB_HOSTS": " ".join(job.task_nodes),
        "LSB_MCPU_HOSTS": " ".join(f"{share.node} {share.cpus}" for share in job.shares),
        "LSB_DJOB_NUMPROC": request.processors,
        "LSB_MAX_NUM_PROCESSORS": request.processors,
        "LSB_DJOB_HOSTFILE": host_file,
        "LSB_OUTPUTFILE": stdout,
        "LSB_ERRORFILE": stderr,
    }


def _loadleveler(job: Job, host_file: str) -> Mapping[str, object]:
    request = job.request
    stdout, stderr = output_paths(job)
    return {
        "LOADL_STEP_ID": job.id,
        "LOADL_JOB_NAME": request.name,
        "LOADL_STEP_CLASS": request.queue,
        "LOADL_STEP_OWNER": job.owner.user,
        "LOADL_STEP_INITDIR": request.workdir,
        "LOADL_STEP_OUT": stdout,
        "LOADL_STEP_ERR": stderr,
        "LOADL_PROCESSOR_LIST": " ".join(_rank_nodes(job)),
        "LOADL_HOSTFILE": host_file,
        "LOADL_TOTAL_TASKS": sum(_tasks_per_node(job)),
        "LOADLBATCH": "yes",
    }


def _slurm(job: Job, _: str) -> Mapping[str, object]:
    request, first, tasks = job.request, job.shares[0], _tasks_per_node(job)
    mebibytes = request.memory_bytes >> 20 or None
    variables: dict[str, object] = {
        **dict.fromkeys(("SLURM_JOB_ID", "SLURM_JOBID"), job.id),
        **dict.fromkeys(("SLURM_JOB_NODELIST", "SLURM_NODELIST"), ",".join(share.node for share in job.shares)),
        **dict.fromkeys(("SLURM_JOB_NUM_NODES", "SLURM_NNODES"), len(job.shares)),
        **dict.fromkeys(("SLURM_NTASKS", "SLURM_NPROCS"), sum(tasks)),
        **dict.fromkeys(("SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID"), 0),
        "SLURM_JOB_NAME": request.name,
        "SLURM_JOB_USER": job.owner.user,
        "SLURM_JOB_PARTITION": request.queue,
        "SLURM_JOB_ACCOUNT": request.project or None,
        "SLURM_CPUS_PER_TASK": request.cpus_per_task,
        "SLURM_CPUS_ON_NODE": first.cpus,
        "SLURM_JOB_CPUS_PER_NODE": _with_repeats([share.cpus for share in job.shares]),
        "SLURM_TASKS_PER_NODE": _with_repeats(tasks),
        "SLURM_NTASKS_PER_NODE": max(tasks),
        "SLURM_MEM_PER_NODE": mebibytes if request.memory_scope == "node" else None,
        "SLURM_MEM_PER_CPU": mebibytes if request.memory_scope == "process" else None,
        "SLURM_GPUS_ON_NODE": len(first.gpus) or None,
        "SLURM_RESTART_COUNT": job.runs - 1 or None,
        "SLURMD_NODENAME": first.node,
    }
    if request.array and (bounds := _array_bounds(job)):
        variables |= {"SLURM_ARRAY_JOB_ID": job.number, "SLURM_ARRAY_TASK_ID": job.task}
        variables |= zip(("SLURM_ARRAY_TASK_MIN", "SLURM_ARRAY_TASK_MAX", "SLURM_ARRAY_TASK_STEP"), bounds, strict=True)
        variables["SLURM_ARRAY_TASK_COUNT"] = request.array.size
    return variables


def _with_repeats(counts: list[int]) -> str:
    """Slurm's way to write 2, 2, 2, 1 is `2(x3),1`."""
    runs = ((count, len(list(run))) for count, run in itertools.groupby(counts))
    return ",".join(f"{count}(x{length})" if length > 1 else str(count) for count, length in runs)
