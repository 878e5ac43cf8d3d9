"""Block hashes, and the events that tell which blocks a rank holds.

A hash covers the whole prefix up to the end of its block, so equal hashes mean equal KV and an
index of them is a flat map. BLAKE2 is in the standard library, which is all that a worker can
count on, and at 128 bits no client can forge another's prefix.
"""

import struct
from array import array
from collections.abc import Sequence
from hashlib import blake2b
from typing import Literal, NewType, cast

from msgspec import Struct, msgpack

BlockHash = NewType("BlockHash", bytes)
Tier = Literal["device", "host", "disk"]
TIERS: tuple[Tier, ...] = ("device", "host", "disk")

DIGEST_BYTES = 16
_BLANK = blake2b(digest_size=DIGEST_BYTES)


def root_hash(cache_salt: str | None = None, adapter: str | None = None) -> BlockHash:
    """The parent of a sequence's first block."""
    seed = msgpack.encode((cache_salt, adapter))
    return BlockHash(blake2b(seed, digest_size=DIGEST_BYTES, person=b"root").digest())


def hash_blocks(token_ids: Sequence[int], block_size: int, parent: BlockHash) -> list[BlockHash]:
    """One hash for each full block; a partial last block has none."""
    # This is half of a routing decision. Each choice here is the quickest of its kind.
    words = array("I")
    words.fromlist(token_ids if isinstance(token_ids, list) else list(token_ids))
    del words[len(words) - len(words) % block_size :]
    hashes, digest, blank = [], bytes(parent), _BLANK.copy
    for (block,) in struct.iter_unpack(f"{block_size * words.itemsize}s", words):
        hasher = blank()
        hasher.update(digest + block)
        hashes.append(digest := hasher.digest())
    return cast("list[BlockHash]", hashes)


class Stored(Struct, frozen=True, tag=True):
    hashes: list[BlockHash]
    tier: Tier = "device"


class Removed(Struct, frozen=True, tag=True):
    hashes: list[BlockHash]
    tier: Tier = "device"


class Cleared(Struct, frozen=True, tag=True):
    """Every tier."""


CacheEvent = Stored | Removed | Cleared
