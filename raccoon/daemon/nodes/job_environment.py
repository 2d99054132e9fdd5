"""A job's variables: the site's defaults, then the submitter's, then those that describe the job."""

from collections.abc import Mapping

from raccoon.daemon.core import Core
from raccoon.daemon.nodes import job_files
from raccoon.launch.spool import Attempt
from raccoon.model.job import NO_TASK, Job
from raccoon.model.lease import AGENT_FILE
from raccoon.protocol.ssh import MASTER_VARIABLE
from raccoon.scripts.variables import with_foreign_variables
from raccoon.shepherd.records import TAG_VARIABLE

# Open MPI 4, Open MPI 5 and MPICH each read their own.
_MPI_FILES = {
    "OMPI_MCA_orte_default_hostfile": job_files.OPEN_MPI_FILE,
    "OMPI_MCA_plm_rsh_agent": AGENT_FILE,
    "PRTE_MCA_prte_default_hostfile": job_files.OPEN_MPI_FILE,
    "PRTE_MCA_plm_ssh_agent": AGENT_FILE,
    "HYDRA_HOST_FILE": job_files.MPICH_FILE,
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
        *("RACCOON_JOB_ID", "RACCOON_ARRAY_INDEX", "RACCOON_NODEFILE", "RACCOON_NODE"),
    }
)
# Users set these too, so they are dropped only where a job set them. It lists those that it did.
_ADDED_VARIABLE = "RACCOON_JOB_ADDED"


def build_environment(core: Core, job: Job, attempt: Attempt, tag: str, given: Mapping[str, str]) -> dict[str, str]:
    given, _ = with_foreign_variables(job, given, attempt.path)
    dropped = {*_JOB_VARIABLES, _ADDED_VARIABLE, *given.get(_ADDED_VARIABLE, "").split()}
    environment = core.settings.environment_for(job.owner, job.request) | {
        name: given[name] for name in given if name not in dropped
    }
    nodes = [core.inventory.nodes[share.node] for share in job.shares]
    defaults = _MPI_DEFAULTS | (_LOCAL_MPI_DEFAULTS if all(node.transport == "local" for node in nodes) else {})
    added = {name: value for name, value in defaults.items() if name not in environment}
    added |= {name: attempt.path(file) for name, file in _MPI_FILES.items()} | {"HYDRA_LAUNCHER": "rsh"}
    if job.request.cpus_per_task > 1:
        added["OMP_NUM_THREADS"] = str(job.request.cpus_per_task)
    if (gpus := job_files.visible_gpus(core, job.shares[0])) is not None:
        added["CUDA_VISIBLE_DEVICES"] = gpus
    numbers = [str(core.inventory.nodes[name].number) for name in job.task_nodes]
    environment |= added | {
        "NP": str(job.request.processors),
        "BEOWULF_JOB_MAP": ":".join(numbers),
        "NODES": ",".join(dict.fromkeys(numbers)),
        "RACCOON_JOB_ID": job.id,
        "RACCOON_HOME": str(core.instance.home),
        "RACCOON_NODEFILE": attempt.path(job_files.NODE_FILE),
        TAG_VARIABLE: tag,
        _ADDED_VARIABLE: " ".join(added),
    }
    if job.task != NO_TASK:
        environment["RACCOON_ARRAY_INDEX"] = str(job.task)
    if "PWD" in environment:
        environment["PWD"] = job.request.workdir
    return environment
