"""KV block hashes, and the events that report which blocks a rank holds.

A block's hash covers the whole prefix up to the end of that block. Equal hashes therefore mean
equal KV, and an index of blocks can be a flat map. The hash is BLAKE2, because a worker can rely
only on the standard library, and because at 128 bits no client can forge another client's prefix.
Tokens alone do not determine KV. `CacheIdentity` holds everything else that does, and every part of
dyn hashes blocks through it.

The disk cache stores these hashes, so they must never change.
"""

import struct
from collections.abc import Callable, Sequence
from functools import lru_cache
from hashlib import blake2b
from typing import Literal, NewType, cast

from msgspec import Struct, msgpack

from dyn_cli.core.media import MediaSpan
from dyn_cli.core.packed import pack_tokens

BlockHash = NewType("BlockHash", bytes)
CacheTier = Literal["device", "host", "disk"]
TIERS: tuple[CacheTier, ...] = ("device", "host", "disk")

DIGEST_BYTES = 16
_WORD_BYTES = pack_tokens().itemsize
_EMPTY_HASHER = blake2b(digest_size=DIGEST_BYTES)
_HashPacked = Callable[[bytes, int, BlockHash], list[BlockHash]]


def root_hash(cache_salt: str | None = None, adapter: str | None = None) -> BlockHash:
    """Return the hash that serves as the parent of a sequence's first block."""
    seed = msgpack.encode((cache_salt, adapter))
    return BlockHash(blake2b(seed, digest_size=DIGEST_BYTES, person=b"root").digest())


def hash_blocks(token_ids: Sequence[int], block_size: int, parent: BlockHash) -> list[BlockHash]:
    """Return one hash for each full block of tokens. A partial last block has no hash."""
    return _hash_packed(_pack_full_blocks(token_ids, block_size), block_size, parent)


def _pack_full_blocks(token_ids: Sequence[int], block_size: int) -> bytes:
    """Return the tokens of all full blocks as 32-bit integers."""
    return memoryview(pack_tokens(token_ids))[
        : len(token_ids) - len(token_ids) % block_size
    ].tobytes()


def _hash_packed(words: bytes, block_size: int, parent: BlockHash) -> list[BlockHash]:
    # This loop is half the cost of a routing decision. Copying an empty hasher, and slicing with
    # `iter_unpack`, are faster than the plainer alternatives.
    hashes, digest, new_hasher = [], bytes(parent), _EMPTY_HASHER.copy
    for (block,) in struct.iter_unpack(f"{block_size * _WORD_BYTES}s", words):
        hasher = new_hasher()
        hasher.update(digest + block)
        hashes.append(digest := hasher.digest())
    return cast("list[BlockHash]", hashes)


def _reuse_runs(hash_packed: _HashPacked, run_tokens: int, max_runs: int) -> _HashPacked:
    """Return a version of `hash_packed` that remembers its results for full runs of tokens."""
    hash_run = lru_cache(max_runs)(hash_packed)

    def hash_in_runs(words: bytes, block_size: int, parent: BlockHash) -> list[BlockHash]:
        step = max(1, run_tokens // block_size) * block_size * _WORD_BYTES
        hashes: list[BlockHash] = []
        for start in range(0, len(words), step):
            run = words[start : start + step]
            hashes += (hash_run if len(run) == step else hash_packed)(run, block_size, parent)
            parent = hashes[-1]
        return hashes

    return hash_in_runs


# Short runs cover shared system prompts and the ends of histories, in about 5 MiB. Long runs cover
# four million tokens of histories with few lookups, in about 30 MiB.
_hash_short_runs = _reuse_runs(_hash_packed, run_tokens=256, max_runs=2048)
_hash_long_runs = _reuse_runs(_hash_short_runs, run_tokens=8192, max_runs=512)


def hash_prompt(token_ids: Sequence[int], block_size: int, parent: BlockHash) -> list[BlockHash]:
    """Return the same hashes as `hash_blocks`, reusing those of recent prompts with this prefix."""
    return _hash_long_runs(_pack_full_blocks(token_ids, block_size), block_size, parent)


class CacheIdentity(Struct, frozen=True):
    """Everything beside its tokens that determines a sequence's KV.

    A version of the weights belongs in `cache_salt`, and one of an adapter in `adapter`, because
    engines report those two strings in their cache events.
    """

    cache_salt: str | None = None
    adapter: str | None = None
    media: Sequence[MediaSpan] = ()
    """The media in the prompt, in order. Two images of one size have the same token ids."""

    @property
    def root(self) -> BlockHash:
        return root_hash(self.cache_salt, self.adapter)

    def hash_prompt(self, token_ids: Sequence[int], block_size: int) -> list[BlockHash]:
        """Return the hash of each full block of a prompt that may well have been seen recently."""
        return hash_with_media(token_ids, block_size, self.root, self.media, 0, hash_prompt)

    def extend_hashes(
        self, hashes: list[BlockHash], token_ids: Sequence[int], block_size: int, num_blocks: int
    ) -> None:
        """Append to the `hashes` of a sequence's leading blocks, until there are `num_blocks`."""
        if len(hashes) < num_blocks:
            start, parent = len(hashes) * block_size, hashes[-1] if hashes else self.root
            tokens = token_ids[start : num_blocks * block_size]
            hashes += hash_with_media(tokens, block_size, parent, self.media, start)


def hash_with_media(
    token_ids: Sequence[int],
    block_size: int,
    parent: BlockHash,
    media: Sequence[MediaSpan],
    offset: int = 0,
    hash_text: Callable[[Sequence[int], int, BlockHash], list[BlockHash]] = hash_blocks,
) -> list[BlockHash]:
    """Do as `hash_blocks` does, and mix each item's digest into the blocks that it overlaps.

    `offset` is the position of the first token, as the spans count. Where in a block an item lies
    is left out, because not all engines report that, and the block's tokens show it anyway.
    """
    if not media:
        return hash_text(token_ids, block_size, parent)
    digests_by_block: dict[int, dict[str, None]] = {}
    for span in media:
        start, end = max(span.start - offset, 0), min(span.end - offset, len(token_ids))
        for index in range(start // block_size, -(-end // block_size)) if start < end else ():
            digests_by_block.setdefault(index, {})[span.digest] = None
    hashes: list[BlockHash] = []
    for index, digests in sorted(digests_by_block.items()):
        text = token_ids[len(hashes) * block_size : index * block_size]
        hashes += hash_text(text, block_size, hashes[-1] if hashes else parent)
        seed = msgpack.encode((hashes[-1] if hashes else parent, list(digests)))
        mixed = BlockHash(blake2b(seed, digest_size=DIGEST_BYTES, person=b"media").digest())
        block = token_ids[index * block_size : (index + 1) * block_size]
        hashes += hash_blocks(block, block_size, mixed)
    rest = token_ids[len(hashes) * block_size :]
    return hashes + hash_text(rest, block_size, hashes[-1] if hashes else parent)


class BlocksStored(Struct, frozen=True, tag="Stored", omit_defaults=True):
    """A KV cache event: a tier now holds these blocks."""

    hashes: list[BlockHash]
    tier: CacheTier = "device"
    checkpoints: list[BlockHash] = []
    """The blocks at whose end a hybrid model can now resume. See `EngineInfo.needs_checkpoints`."""


class BlocksRemoved(Struct, frozen=True, tag="Removed", omit_defaults=True):
    """A KV cache event: a tier has evicted these blocks."""

    hashes: list[BlockHash]
    tier: CacheTier = "device"
    checkpoints: list[BlockHash] = []


class AllBlocksCleared(Struct, frozen=True, tag="Cleared"):
    """A KV cache event: every tier of the rank is now empty."""


CacheEvent = BlocksStored | BlocksRemoved | AllBlocksCleared
"""A change in a rank's KV cache. Adapters get these from `HashTranslator`."""
