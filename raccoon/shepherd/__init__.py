"""The process that looks after one attempt at a job, and outlives the daemon.

It may run as root, and there is one per job, so it is small and imports only the standard library, all of it up front.
"""
