"""The limit on open files, whose usual soft value of 1,024 is too few connections."""

import resource
from contextlib import suppress


def allow_many_connections() -> None:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 2**20), hard))
