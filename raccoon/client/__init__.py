"""Raccoon's Python interface. The names in `__all__` are public; the modules of this package are not.

from raccoon.client import Client

with Client() as raccoon:
    job_id = raccoon.submit(["hostname"], processors=1, wall_seconds=60)
    (job,) = raccoon.wait([job_id])
    print(job["state"], job["stdout"])
"""

from raccoon.client.client import Client
from raccoon.model.errors import Fault, RaccoonError

__all__ = ["Client", "Fault", "RaccoonError"]
