"""From an engine's own block hashes to dyn's."""

from array import array
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from dyn_cli.core.blocks import (
    DIGEST_BYTES,
    TIERS,
    AllBlocksCleared,
    BlockHash,
    BlocksRemoved,
    BlocksStored,
    CacheTier,
    hash_blocks,
    root_hash,
)
from dyn_cli.core.engine import RankLoad

MIN_BLOCK_SIZE = 16
_TOKEN_BYTES = array("I").itemsize

EngineHash = int | bytes
"""Opaque: it only ties a removal to its store, and a page to its parent."""


class _PartialBlock(NamedTuple):
    """Pages that end inside a block. They share one record, since a page may be one token."""

    data: bytes
    """The hash of the last whole block, then the tokens that follow it, up to the last page."""
    pages: Sequence[EngineHash]


_Page = BlockHash | _PartialBlock


class HashTranslator:
    """Follows one rank's cache. A page counts as held until its last copy is removed.

    Small pages are merged into blocks of `block_size`, which spares the router a hash per token.
    Such a block comes and goes with its last page.
    """

    def __init__(self, page_size: int, *, min_block_size: int = MIN_BLOCK_SIZE) -> None:
        self._page_size = page_size
        self.block_size = page_size * -(-min_block_size // page_size)
        self._pages: dict[CacheTier, dict[EngineHash, _Page]] = {tier: {} for tier in TIERS}
        # With EAGLE or MTP, an engine's hash also covers the next token, so several of its pages
        # can end the same block.
        self._pages_per_block: dict[CacheTier, Counter[BlockHash]] = {
            tier: Counter() for tier in TIERS
        }
        self._spare_copies: Counter[EngineHash] = Counter()  # on the device
        self.unplaced_pages = 0

    def store(
        self,
        hashes: Sequence[EngineHash],
        parent: EngineHash | None,
        token_ids: Sequence[int],
        cache_salt: str | None = None,
        adapter: str | None = None,
        tier: CacheTier = "device",
    ) -> BlocksStored | None:
        """None if the pages cannot be placed: their size is off, or their parent unknown."""
        size = self._page_size
        before = root_hash(cache_salt, adapter) if parent is None else self._prefix_of(parent)
        if before is None or len(token_ids) != len(hashes) * size:
            self.unplaced_pages += len(hashes)
            return None
        last, tokens = BlockHash(before[:DIGEST_BYTES]), array("I", before[DIGEST_BYTES:])
        known_pages, per_block = len(tokens) // size, self.block_size // size
        tokens.fromlist(list(token_ids))
        blocks = hash_blocks(tokens, self.block_size, last)
        pages: dict[EngineHash, _Page] = {}
        for n, start in enumerate(range(-known_pages, len(hashes), per_block)):
            inner = hashes[max(start, 0) : start + per_block - 1]
            if inner:
                begun = tokens[n * self.block_size : (n + 1) * self.block_size - size]
                pages |= dict.fromkeys(inner, _PartialBlock(last + begun.tobytes(), inner))
            if n < len(blocks):
                last = pages[hashes[start + per_block - 1]] = blocks[n]
        return self._hold(pages, tier)

    def block_of(self, engine_hash: EngineHash) -> BlockHash | None:
        """Return dyn's hash of the block that ends with this page, if the rank holds one."""
        page = self._find(engine_hash)
        return None if isinstance(page, _PartialBlock) else page

    def copy(self, hashes: Sequence[EngineHash], tier: CacheTier) -> BlocksStored:
        """For pages that reach a tier from another, whose events need not repeat their tokens."""
        return self._hold({h: page for h in hashes if (page := self._find(h))}, tier)

    def remove(self, hashes: Sequence[EngineHash], tier: CacheTier = "device") -> BlocksRemoved:
        gone, pages, counts = [], self._pages[tier], self._pages_per_block[tier]
        for theirs in hashes:
            if tier == "device" and (spare := self._spare_copies.pop(theirs, 0)):
                if spare > 1:
                    self._spare_copies[theirs] = spare - 1
            elif isinstance(page := pages.pop(theirs, None), bytes):
                counts[page] -= 1
                if not counts[page]:
                    del counts[page]
                    gone.append(page)
        return BlocksRemoved(gone, tier)

    def clear(self) -> AllBlocksCleared:
        for tier in TIERS:
            self._pages[tier].clear()
            self._pages_per_block[tier].clear()
        self._spare_copies.clear()
        return AllBlocksCleared()

    def _find(self, theirs: EngineHash) -> _Page | None:
        return next((pages[theirs] for pages in self._pages.values() if theirs in pages), None)

    def _prefix_of(self, theirs: EngineHash) -> bytes | None:
        """Return the hash of the last whole block up to this page, then the tokens after it."""
        page = self._find(theirs)
        if not isinstance(page, _PartialBlock):
            return page
        later_pages = len(page.pages) - 1 - page.pages.index(theirs)
        return page.data[: len(page.data) - later_pages * self._page_size * _TOKEN_BYTES]

    def _hold(self, pages: dict[EngineHash, _Page], tier: CacheTier) -> BlocksStored:
        held = self._pages[tier]
        repeated = {theirs for theirs in pages if theirs in held}
        if tier == "device":
            self._spare_copies.update(repeated)
        ends = {theirs: page for theirs, page in pages.items() if isinstance(page, bytes)}
        self._pages_per_block[tier].update(
            b for theirs, b in ends.items() if theirs not in repeated
        )
        held |= pages
        return BlocksStored(list(ends.values()), tier)


def add_unplaced_counts(
    loads: Iterable[RankLoad], ranks: Iterable[HashTranslator]
) -> list[RankLoad]:
    pairs = zip(loads, ranks, strict=True)
    return [replace(load, unplaced_pages=rank.unplaced_pages) for load, rank in pairs]
