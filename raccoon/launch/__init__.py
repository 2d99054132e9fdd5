"""The daemon's side of starting a job on the master: the spool and the launcher."""
