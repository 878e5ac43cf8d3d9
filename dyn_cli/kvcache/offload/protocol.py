"""What a leader and its ranks say to each other.

A `TransferPlan` travels with the engine's own step. The rest goes over a socket that each rank listens on.
"""

from msgspec import Struct

from dyn_cli.core.kv_offload import OffloadConfig


class RankReport(Struct, frozen=True):
    block_bytes: int
    layout: str


class HostAllocation(Struct, frozen=True):
    """The leader's answer. The host tier's memory comes with it, as a descriptor."""

    host_blocks: int
    disk_blocks: int
    offset: int
    """Of this rank's region."""


class BlockTransfer(Struct, frozen=True):
    number: int
    device_blocks: list[int]
    host_slots: list[int]


class TransferPlan(Struct, frozen=True):
    """For one step of the engine, in the order of the fields."""

    settle: list[int] = []
    """Earlier saves, by number, whose blocks this step overwrites."""
    load: BlockTransfer | None = None
    save: BlockTransfer | None = None
    """Of blocks that are full after this step."""


class Done(Struct, frozen=True):
    number: int
    ok: bool
    seconds: float = 0


def rank_address(offload: OffloadConfig, dp_rank: int, rank: int) -> str:
    return offload.path(f"{dp_rank}-{rank}")
