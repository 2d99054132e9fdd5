"""A process's resource limits, by the names under which a job carries them."""

import resource
from collections.abc import Mapping

UNLIMITED = -1
# XML-RPC carries large numbers as doubles, which are exact up to here. No higher limit can be reached in practice.
LARGEST = 2**53

# A job takes `memlock` from its node daemon, since RDMA needs more than a login has. `ofile` is `nofile` again.
RESOURCES: dict[str, int] = {
    name.removeprefix("RLIMIT_").lower(): getattr(resource, name)
    for name in dir(resource)
    if name.startswith("RLIMIT_") and name not in ("RLIMIT_MEMLOCK", "RLIMIT_OFILE")
}


def soft_limits() -> dict[str, int]:
    """This process's soft limits that a job inherits, as in {"stack": 8388608, "cpu": UNLIMITED}."""
    found = {name: resource.getrlimit(number)[0] for name, number in RESOURCES.items()}
    return {name: value if 0 <= value <= LARGEST else UNLIMITED for name, value in found.items()}


def set_soft_limits(limits: Mapping[str, int]) -> None:
    """Give this process these soft limits, as far as its hard limits allow."""
    for name in limits.keys() & RESOURCES.keys():
        wanted, hard = limits[name], resource.getrlimit(RESOURCES[name])[1]
        is_allowed = hard == resource.RLIM_INFINITY or 0 <= wanted <= hard
        soft = hard if wanted == UNLIMITED or not is_allowed else wanted
        resource.setrlimit(RESOURCES[name], (soft, hard))
