"""Which cores a lease gets."""

from collections import Counter
from collections.abc import Iterable, Sequence


def choose(cores: Sequence[int], taken: Iterable[int], count: int, had: Sequence[int] = ()) -> list[int]:
    """The least used of `cores`, and among equals those that the lease had before."""
    uses = Counter(taken)
    return sorted(sorted(cores, key=lambda core: (uses[core], core not in had))[:count])
