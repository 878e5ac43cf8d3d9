"""The messages between a worker and its ranks' tiers, and between the tiers of two workers."""

from typing import NamedTuple

from msgspec import Struct

from dyn_cli.core.blocks import BlockHash
from dyn_cli.core.kv_offload import OffloadConfig
from dyn_cli.ipc.transport import LinkSettings


class BlockKey(NamedTuple):
    """A block's hash, with that of the block before it in its prompt."""

    hash: BlockHash
    parent: BlockHash | None


class StartSharing(Struct, frozen=True, tag=True):
    """The worker's first command. The reply pairs a `SharingStarted` with an `ErrorInfo`."""

    links: LinkSettings | None
    """None if all peers are on this host. The secret comes this way, as engines log configs."""


class SharingStarted(Struct, frozen=True):
    """Where a rank serves its blocks, and what determines their bytes."""

    address: str
    description: dict[str, str]


class HoldBlocks(Struct, frozen=True, tag=True):
    """A command to keep a prompt's blocks in the host tier until the connection closes.

    The reply is the number of blocks that were pulled.
    """

    hashes: list[BlockHash]
    first_block: int = 0
    peer: str = ""
    """The address from which to pull the blocks that the tiers lack."""

    def list_keys(self) -> list[BlockKey]:
        return list(map(BlockKey, self.hashes, [None, *self.hashes]))[self.first_block :]


class BlockRequest(Struct, frozen=True):
    """A request to a peer. The reply is a `BlockOffer` or a `LinkRejected`."""

    space: bytes
    keys: list[BlockKey]


class BlockOffer(Struct, frozen=True, tag=True):
    """The number of leading blocks of a `BlockRequest` whose bytes follow, without framing."""

    num_blocks: int


def get_command_address(config: OffloadConfig, dp_rank: int) -> str:
    """Return the path of the socket on which a rank's `SharingService` takes commands."""
    return config.path(f"hold-{dp_rank}")
