"""Block hashes, and the events that tell which blocks a rank holds.

A hash covers the whole prefix up to the end of its block, so equal hashes mean equal KV and an
index of them is a flat map. BLAKE2 is in the standard library, which is all that a worker can
count on, and at 128 bits no client can forge another's prefix.
"""

import struct
from array import array
from collections.abc import Sequence
from functools import lru_cache
from hashlib import blake2b
from typing import Literal, NewType, cast

from msgspec import Struct, msgpack

BlockHash = NewType("BlockHash", bytes)
CacheTier = Literal["device", "host", "disk"]
TIERS: tuple[CacheTier, ...] = ("device", "host", "disk")

DIGEST_BYTES = 16
_WORD_BYTES = array("I").itemsize
_RUN_TOKENS = 256
_REMEMBERED_RUNS = 2048  # half a million tokens, in some 5 MiB
_BLANK = blake2b(digest_size=DIGEST_BYTES)


def root_hash(cache_salt: str | None = None, adapter: str | None = None) -> BlockHash:
    """The parent of a sequence's first block."""
    seed = msgpack.encode((cache_salt, adapter))
    return BlockHash(blake2b(seed, digest_size=DIGEST_BYTES, person=b"root").digest())


def hash_blocks(token_ids: Sequence[int], block_size: int, parent: BlockHash) -> list[BlockHash]:
    """One hash for each full block; a partial last block has none."""
    return _hash_words(_words(token_ids, block_size).tobytes(), block_size, parent)


def _words(token_ids: Sequence[int], block_size: int) -> "array[int]":
    words = array("I")
    words.fromlist(token_ids if isinstance(token_ids, list) else list(token_ids))
    del words[len(words) - len(words) % block_size :]
    return words


def _hash_words(words: bytes, block_size: int, parent: BlockHash) -> list[BlockHash]:
    # This is half of a routing decision. Each choice here is the quickest of its kind.
    hashes, digest, blank = [], bytes(parent), _BLANK.copy
    for (block,) in struct.iter_unpack(f"{block_size * _WORD_BYTES}s", words):
        hasher = blank()
        hasher.update(digest + block)
        hashes.append(digest := hasher.digest())
    return cast("list[BlockHash]", hashes)


_remembered = lru_cache(_REMEMBERED_RUNS)(_hash_words)


def hash_prompt(token_ids: Sequence[int], block_size: int, parent: BlockHash) -> list[BlockHash]:
    """The same, for prompts that often begin as recent ones did."""
    data, hashes = _words(token_ids, block_size).tobytes(), list[BlockHash]()
    step = max(1, _RUN_TOKENS // block_size) * block_size * _WORD_BYTES
    for start in range(0, len(data), step):
        hashes += _remembered(data[start : start + step], block_size, parent)
        parent = hashes[-1]
    return hashes


class BlocksStored(Struct, frozen=True, tag="Stored", omit_defaults=True):
    hashes: list[BlockHash]
    tier: CacheTier = "device"
    checkpoints: list[BlockHash] = []
    """Blocks at whose end a hybrid model can now resume. See `EngineInfo.needs_checkpoints`."""


class BlocksRemoved(Struct, frozen=True, tag="Removed", omit_defaults=True):
    hashes: list[BlockHash]
    tier: CacheTier = "device"
    checkpoints: list[BlockHash] = []


class AllBlocksCleared(Struct, frozen=True, tag="Cleared"):
    """Every tier."""


CacheEvent = BlocksStored | BlocksRemoved | AllBlocksCleared
