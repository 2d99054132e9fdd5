"""What Maui 3.3.1 can take. Past these it crashes, or drops data without a word, so each keeps a margin."""

REPLY_BYTES = 2_000_000  # past 2 MiB, the whole reply is discarded
NODE_LIST_BYTES = 58_000  # one job's; a record near 64 KiB crashes it
FEATURE_LIST_BYTES = 1_000  # one node's; 1 KiB crashes it
NODES = 5_120
JOBS = 3_700  # the table holds 4,095, but showq stops near 3,775
NODES_PER_JOB = 1_024  # a larger job is started with only this many
TASKS_PER_JOB = 4_095
# Tables of names that only grow while Maui runs.
FEATURES = 120
SYSTEMS = 100  # operating systems, and architectures
USERS = 1_500  # and as many groups
