"""Handing Maui an order, though Wiki has no priority attribute.

Under Raccoon's maui.cfg a job's priority is its tasks times its disk per task, which Maui reads at every poll. So each
processor is given some disk that does not exist, and each job asks for just enough of it to take its place.
"""

from collections.abc import Sequence

# Maui sums the nodes' disk in 32 bits. Past that it still starts jobs, but makes no reservations, and wide jobs starve.
_CLUSTER_DISK = 2_000_000_000
_MOST_PER_CPU = 1_000_000


def disk_per_cpu(cluster_cpus: int) -> int:
    return min(_MOST_PER_CPU, _CLUSTER_DISK // max(1, cluster_cpus))


def disks(task_counts: Sequence[int], most: int) -> list[int]:
    """Disk per task for jobs that are best first. If `most` is too little to set all apart, the last ones tie at 0."""
    priority = 0
    for tasks in reversed(task_counts):
        priority = (priority // tasks + 1) * tasks
    amounts = []
    for tasks in task_counts:
        amounts.append(disk := min(most, max(0, priority) // tasks))
        priority = disk * tasks - 1
    return amounts
