"""The site's policy in the daemon: its usage on disk, its moves of jobs, its filter program and its reports."""
