"""The messages between an `OffloadScheduler` and the `TransferWorker` of each of its ranks.

Each rank listens on a Unix socket, and the scheduler connects to all of them. At startup:

1. the rank sends its `RankLayout`;
2. the scheduler sends the host memory's file descriptor, and a `HostAllocation`;
3. the rank maps its region, and replies with None or an `ErrorInfo`.

After that, the socket carries only the rank's `TransferResult` messages. A `TransferPlan` travels
with the engine's own description of a step, so that it reaches every rank at the right moment.
"""

from msgspec import Struct

from dyn_cli.core.kv_offload import OffloadConfig


class RankLayout(Struct, frozen=True):
    """The size and layout of one rank's part of a block. See `DeviceCache`."""

    block_bytes: int
    layout: str


class HostAllocation(Struct, frozen=True):
    """The sizes of the tiers, and where a rank's region starts in the shared host memory."""

    host_blocks: int
    disk_blocks: int
    offset: int


class BlockTransfer(Struct, frozen=True):
    """A numbered copy between device blocks and the host slots at the same positions."""

    number: int
    device_blocks: list[int]
    host_slots: list[int]


class TransferPlan(Struct, frozen=True):
    """Every rank's work around one step of the engine, in the order of the fields."""

    settle: list[int] = []
    """The numbers of earlier saves that read from device blocks which this step overwrites."""
    load: BlockTransfer | None = None
    """The blocks to load before the forward pass."""
    save: BlockTransfer | None = None
    """The blocks to save after the forward pass, by when they are full."""


class TransferResult(Struct, frozen=True):
    """The end of a `BlockTransfer`. `ok` is false if the copy failed or was cancelled."""

    number: int
    ok: bool
    seconds: float = 0


def get_rank_address(config: OffloadConfig, dp_rank: int, rank: int) -> str:
    """Return the path of the socket on which a rank's `TransferWorker` listens."""
    return config.path(f"{dp_rank}-{rank}")
