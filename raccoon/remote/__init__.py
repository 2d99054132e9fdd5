"""Both ends of a step: a command that a job, or a user, runs on a node."""
