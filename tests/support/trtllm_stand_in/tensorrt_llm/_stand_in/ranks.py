"""All ranks live in one process here, and take turns."""

current = 0


def mpi_rank():
    return current
