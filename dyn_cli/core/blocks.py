"""Block hashes, and the events that tell which blocks a rank holds.

A hash covers the whole prefix up to the end of its block, so equal hashes mean equal KV and an
index of them is a flat map. BLAKE2 is in the standard library, which is all that a worker can
count on, and at 128 bits no client can forge another's prefix.
"""

from array import array
from collections.abc import Sequence
from hashlib import blake2b
from typing import NewType

from msgspec import Struct, msgpack

BlockHash = NewType("BlockHash", bytes)

DIGEST_BYTES = 16


def root_hash(cache_salt: str | None = None, adapter: str | None = None) -> BlockHash:
    """The parent of a sequence's first block."""
    seed = msgpack.encode((cache_salt, adapter))
    return BlockHash(blake2b(seed, digest_size=DIGEST_BYTES, person=b"root").digest())


def hash_blocks(token_ids: Sequence[int], block_size: int, parent: BlockHash) -> list[BlockHash]:
    """One hash for each full block; a partial last block has none."""
    words = array("I", token_ids)
    data, stride = words.tobytes(), block_size * words.itemsize
    hashes = []
    for end in range(stride, len(data) + 1, stride):
        block = data[end - stride : end]
        parent = BlockHash(blake2b(parent + block, digest_size=DIGEST_BYTES).digest())
        hashes.append(parent)
    return hashes


class Stored(Struct, frozen=True, tag=True):
    hashes: list[BlockHash]


class Removed(Struct, frozen=True, tag=True):
    hashes: list[BlockHash]


class Cleared(Struct, frozen=True, tag=True):
    pass


CacheEvent = Stored | Removed | Cleared
