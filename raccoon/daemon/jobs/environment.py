"""A job's variables: the site's defaults, the submitter's, those derived for the job, and those that its user set."""

from collections.abc import Mapping

from raccoon.daemon.core import Core
from raccoon.daemon.jobs import files
from raccoon.daemon.jobs.files import JobPaths
from raccoon.model.allocation import AGENT_FILE
from raccoon.model.job import NO_TASK, Job
from raccoon.model.program import SCRATCH_VARIABLE, TAG_VARIABLE
from raccoon.model.request import Payload
from raccoon.protocol.ssh import MASTER_VARIABLE
from raccoon.scripts.variables import LONGEST_VALUE, with_foreign_variables

# Open MPI 4, Open MPI 5 and MPICH each read their own.
_MPI_FILES = {
    "OMPI_MCA_orte_default_hostfile": files.OPEN_MPI_FILE,
    "OMPI_MCA_plm_rsh_agent": AGENT_FILE,
    "PRTE_MCA_prte_default_hostfile": files.OPEN_MPI_FILE,
    "PRTE_MCA_plm_ssh_agent": AGENT_FILE,
    "HYDRA_HOST_FILE": files.MPICH_FILE,
    "HYDRA_LAUNCHER_EXEC": AGENT_FILE,
}
_MPI_DEFAULTS = {
    # Open MPI binds from core 0, so jobs that share a node would collide.
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "PRTE_MCA_hwloc_default_binding_policy": "none",
    # The agent carries the environment, and MPICH would lay the first node's variables over each node's own.
    "HYDRA_ENV": "none",
}
# Local nodes may be on a machine that has no other interface.
_LOCAL_MPI_DEFAULTS = {"OMPI_MCA_btl_tcp_if_include": "lo", "OMPI_MCA_oob_tcp_if_include": "lo"}
_JOB_VARIABLES = frozenset(
    {
        *("NP", "BEOWULF_JOB_MAP", "NODES", "BPROC_RANK", TAG_VARIABLE, MASTER_VARIABLE),
        *("RACCOON_JOB_ID", "RACCOON_ARRAY_INDEX", "RACCOON_NODEFILE", "RACCOON_NODE", SCRATCH_VARIABLE),
    }
)
# Users set these too, so they are dropped only where a job set them. It lists those that it did.
_ADDED_VARIABLE = "RACCOON_JOB_ADDED"


def build_environment(core: Core, job: Job, paths: JobPaths, payload: Payload, on_node: bool) -> dict[str, str]:
    given, _ = with_foreign_variables(job, payload.environment, paths.file)
    environment = core.settings.environment_for(job.owner, job.request) | _without_enclosing_job(given)
    if "PWD" in environment:
        environment["PWD"] = job.request.workdir
    own = {name: payload.environment[name] for name in payload.own_variables}
    added = {name: value for name, value in _for_mpi(core, job, paths, environment).items() if name not in own}
    fixed = _for_raccoon(core, job, paths, on_node)
    if (gpus := files.visible_gpus(core, job.shares[0])) is not None:
        added["CUDA_VISIBLE_DEVICES"] = fixed["CUDA_VISIBLE_DEVICES"] = gpus
    return environment | added | _for_bproc(core, job, on_node) | own | fixed | {_ADDED_VARIABLE: " ".join(added)}


def _without_enclosing_job(given: Mapping[str, str]) -> dict[str, str]:
    dropped = {*_JOB_VARIABLES, _ADDED_VARIABLE, *given.get(_ADDED_VARIABLE, "").split()}
    # That job's scratch directory goes when it ends.
    if (scratch := given.get(SCRATCH_VARIABLE)) and f"{given.get('TMPDIR')}/".startswith(f"{scratch}/"):
        dropped.add("TMPDIR")
    return {name: value for name, value in given.items() if name not in dropped}


def _for_mpi(core: Core, job: Job, paths: JobPaths, environment: Mapping[str, str]) -> dict[str, str]:
    is_all_local = all(core.inventory.nodes[share.node].transport == "local" for share in job.shares)
    defaults = _MPI_DEFAULTS | (_LOCAL_MPI_DEFAULTS if is_all_local else {})
    variables = {name: value for name, value in defaults.items() if name not in environment}
    variables |= {name: paths.file(file) for name, file in _MPI_FILES.items()} | {"HYDRA_LAUNCHER": "rsh"}
    if job.request.cpus_per_task > 1:
        variables["OMP_NUM_THREADS"] = str(job.request.cpus_per_task)
    return variables


def _for_bproc(core: Core, job: Job, on_node: bool) -> dict[str, str]:
    numbers = [str(core.inventory.nodes[name].number) for name in job.task_nodes]
    variables = {
        "NP": str(job.request.processors),
        "BEOWULF_JOB_MAP": ":".join(numbers),
        "NODES": ",".join(dict.fromkeys(numbers)),
    }
    if on_node:
        variables["BPROC_RANK"] = "0000000"
    return {name: value for name, value in variables.items() if len(value) <= LONGEST_VALUE}


def _for_raccoon(core: Core, job: Job, paths: JobPaths, on_node: bool) -> dict[str, str]:
    """Give the variables that Raccoon's own commands rely on inside the job."""
    variables = {
        "RACCOON_JOB_ID": job.id,
        "RACCOON_HOME": str(core.instance.home),
        "RACCOON_NODEFILE": paths.file(files.NODE_FILE),
        TAG_VARIABLE: paths.tag,
    }
    if job.task != NO_TASK:
        variables["RACCOON_ARRAY_INDEX"] = str(job.task)
    if on_node:
        first = core.inventory.nodes[job.shares[0].node]
        variables["RACCOON_NODE"] = first.name
        if first.transport != "local":
            variables[MASTER_VARIABLE] = files.master_name(core)
    return variables
