"""Choosing nodes for a demand's pieces. A placement is found whenever one exists."""

from collections import deque
from collections.abc import Iterable, Mapping, Sequence

from raccoon.model.job import Share
from raccoon.sched.demand import Demand, Piece

# For each kind of piece: the nodes that take any, best first, and how many each takes.
Supply = Sequence[Mapping[str, int]]


def place(demand: Demand, supply: Supply) -> tuple[Share, ...] | None:
    """GPUs are numbered from 0 here; real devices are chosen when the job starts."""
    piece, count = demand[0]
    if piece.packs:
        return _fill(piece, count, supply[0])
    chosen = match([count for _, count in demand], supply)
    if any(len(names) < count for names, (_, count) in zip(chosen, demand, strict=True)):
        return None
    return tuple(_share(name, piece, 1) for names, (piece, _) in zip(chosen, demand, strict=True) for name in names)


def _share(name: str, piece: Piece, count: int) -> Share:
    memory = piece.memory_bytes * count + piece.node_memory_bytes
    return Share(name, piece.cpus * count, memory, tuple(range(piece.gpus)))


def _fill(piece: Piece, count: int, takes: Mapping[str, int]) -> tuple[Share, ...] | None:
    shares = []
    for name, most in takes.items():
        shares.append(_share(name, piece, min(most, count)))
        count -= most
        if count <= 0:
            return tuple(shares)
    return None


def match(counts: Sequence[int], candidates: Sequence[Iterable[str]]) -> list[list[str]]:
    """Distinct nodes for as many places as possible: a maximum bipartite matching, by augmenting paths."""
    options = [list(names) for names in candidates]
    untried = [iter(names) for names in options]
    owner: dict[str, int] = {}
    stuck: set[int] = set()  # groups from which no path leads to a free node, now or later

    def grow(group: int) -> bool:
        # Each group reached, with the group that wants one of its nodes, and that node.
        wanted: dict[int, tuple[int, str] | None] = {group: None}
        queue = deque([group])
        while queue:
            current = queue.popleft()
            # A node once taken stays taken by some group, so the search for a free one never goes back.
            if (free := next((name for name in untried[current] if name not in owner), None)) is not None:
                owner[free] = current
                while (step := wanted[current]) is not None:
                    current, name = step
                    owner[name] = current
                return True
            for name in options[current]:
                if owner[name] not in wanted and owner[name] not in stuck:
                    wanted[owner[name]] = current, name
                    queue.append(owner[name])
        stuck.update(wanted)
        return False

    # The choosiest first, so that few need to be moved.
    for group in sorted(range(len(counts)), key=lambda group: len(options[group])):
        for _ in range(counts[group]):
            if not grow(group):
                break
    return [[name for name in names if owner.get(name) == group] for group, names in enumerate(options)]
