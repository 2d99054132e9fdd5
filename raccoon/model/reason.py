"""Why a job is as it is: a stable code for programs, and a sentence for people."""

from enum import StrEnum
from typing import NamedTuple


class Code(StrEnum):
    """A job's `reason_code`. The words are public: add to them, never rename one."""

    NONE = ""
    OTHER = "other"  # stored before reasons had codes, or sent by a later release

    # What a user, an administrator or the scheduler decided.
    HELD = "held"
    CANCELLED = "cancelled"
    REJECTED = "rejected"
    REQUEUED = "requeued"
    SUSPENDED = "suspended"
    PREEMPTED = "preempted"
    DEPENDENCY_FAILED = "dependency_failed"
    RESTORED = "restored"

    # Why a queued job waits. These are worked out when asked for, and never stored.
    RESOURCES = "resources"
    PRIORITY = "priority"
    RESERVATION = "reservation"
    NODES_DOWN = "nodes_down"
    DEPENDENCY = "dependency"
    BEGIN_TIME = "begin_time"
    LIMIT = "limit"
    ARRAY_LIMIT = "array_limit"
    SITE_RESOURCE = "site_resource"
    PREEMPTING = "preempting"
    MAUI = "maui"
    MAUI_DOWN = "maui_down"

    # Why a job has not begun.
    START_REFUSED = "start_refused"
    START_FAILED = "start_failed"
    NODE_ERROR = "node_error"
    START_TIMEOUT = "start_timeout"
    DISK_FULL = "disk_full"
    TERMINAL = "terminal"
    OPENING_FILES = "opening_files"
    PROCESS_SHORTAGE = "process_shortage"

    # How its program ended.
    EXIT_STATUS = "exit_status"
    SIGNAL = "signal"
    TIME_LIMIT = "time_limit"
    MEMORY_LIMIT = "memory_limit"
    CPU_LIMIT = "cpu_limit"
    TERMINAL_CLOSED = "terminal_closed"

    # What happened on one of its hosts.
    NODE_OWNER = "node_owner"
    RENICED = "reniced"
    NODE_DOWN = "node_down"
    NODE_RESTARTED = "node_restarted"
    LEASE_EXPIRED = "lease_expired"
    SHEPHERD_LOST = "shepherd_lost"
    DAMAGED_FILE = "damaged_file"
    INTERNAL_ERROR = "internal_error"

    @classmethod
    def _missing_(cls, value: object) -> "Code":
        return cls.OTHER


# The program exited, or was killed by something other than Raccoon.
OWN_ENDINGS = frozenset({Code.NONE, Code.EXIT_STATUS, Code.SIGNAL})
# Causes outside the job, for which `--rerun` queues it again.
HOST_FAULTS = frozenset(
    {
        Code.NODE_DOWN,
        Code.NODE_RESTARTED,
        Code.LEASE_EXPIRED,
        Code.SHEPHERD_LOST,
        Code.DAMAGED_FILE,
        Code.INTERNAL_ERROR,
    }
)


class Reason(NamedTuple):
    """Code decides by `code`. Nothing reads `text` back."""

    code: Code
    text: str
    by: str = ""  # who held, cancelled or rejected the job

    def __bool__(self) -> bool:
        return self.code is not Code.NONE


NO_REASON = Reason(Code.NONE, "")
