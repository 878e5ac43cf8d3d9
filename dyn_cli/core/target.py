"""What the router picks."""

from typing import NamedTuple


class Target(NamedTuple):
    """One data-parallel rank of one worker. An engine without ranks has rank 0."""

    worker: str
    dp_rank: int
