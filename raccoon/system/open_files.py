"""This process's limit on open files. The programs that it runs for users should get the one it was started with."""

import resource

AT_START, _MOST = resource.getrlimit(resource.RLIMIT_NOFILE)


def raise_limit() -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, (_MOST, _MOST))
