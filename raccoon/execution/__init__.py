"""Running a job's processes on one host: the spool, the launcher, the shepherd and its container.

A shepherd may run as root, outlives the daemons, and exists once for each job. So this package is small, and imports
only the standard library, all of it up front.
"""
