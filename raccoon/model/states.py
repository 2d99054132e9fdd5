"""Job states, and the only moves between them."""

from enum import StrEnum


class State(StrEnum):
    QUEUED = "queued"
    HELD = "held"
    STARTING = "starting"
    RUNNING = "running"
    SUSPENDED = "suspended"
    CLEANUP = "cleanup"
    COMPLETED = "completed"
    FAILED = "failed"
    CANCELLED = "cancelled"
    TIMEOUT = "timeout"
    LOST = "lost"


WAITING = frozenset({State.QUEUED, State.HELD})
# A job in one of these has been given nodes, and has not yet returned them.
ACTIVE = frozenset({State.STARTING, State.RUNNING, State.SUSPENDED, State.CLEANUP})
FINAL = frozenset({State.COMPLETED, State.FAILED, State.CANCELLED, State.TIMEOUT, State.LOST})

# Every active job leaves through cleanup, so that there is one place where nodes come back.
MOVES: dict[State, frozenset[State]] = {
    State.QUEUED: frozenset({State.HELD, State.STARTING, State.CANCELLED, State.FAILED}),
    State.HELD: frozenset({State.QUEUED, State.CANCELLED, State.FAILED}),
    State.STARTING: frozenset({State.RUNNING, State.CLEANUP}),
    State.RUNNING: frozenset({State.SUSPENDED, State.CLEANUP}),
    State.SUSPENDED: frozenset({State.RUNNING, State.CLEANUP}),
    State.CLEANUP: FINAL | WAITING,
    # Only on a user's word to run a finished job again.
    **dict.fromkeys(FINAL, WAITING),
}
