"""From an engine's own block hashes to dyn's."""

from array import array
from collections import Counter
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from dyn_cli.core.blocks import (
    DIGEST_BYTES,
    TIERS,
    BlockHash,
    Cleared,
    Removed,
    Stored,
    Tier,
    hash_blocks,
    root_hash,
)
from dyn_cli.core.engine import RankLoad

MIN_BLOCK_SIZE = 16

EngineHash = int | bytes
"""Opaque: it only ties a removal to its store, and a page to its parent."""


class HashTranslator:
    """Follows one rank's cache. A page counts as held until its last copy is removed.

    Small pages are merged into blocks of `block_size`, which spares the router a hash per token.
    Such a block comes and goes with its last page.
    """

    def __init__(self, page_size: int, *, min_block_size: int = MIN_BLOCK_SIZE) -> None:
        self._page_size = page_size
        self.block_size = page_size * -(-min_block_size // page_size)
        # For each page: the hash of the last whole block, then the tokens that follow that block.
        self._pages: dict[Tier, dict[EngineHash, bytes]] = {tier: {} for tier in TIERS}
        self._spare_copies: Counter[EngineHash] = Counter()  # on the device
        self.unplaced_pages = 0

    def store(
        self,
        hashes: Sequence[EngineHash],
        parent: EngineHash | None,
        token_ids: Sequence[int],
        cache_salt: str | None = None,
        adapter: str | None = None,
        tier: Tier = "device",
    ) -> Stored | None:
        """None if the pages cannot be placed: their size is off, or their parent unknown."""
        size = self._page_size
        before = root_hash(cache_salt, adapter) if parent is None else self._find(parent)
        if before is None or len(token_ids) != len(hashes) * size:
            self.unplaced_pages += len(hashes)
            return None
        last, tokens, pages = (
            BlockHash(before[:DIGEST_BYTES]),
            array("I", before[DIGEST_BYTES:]),
            [],
        )
        for start in range(0, len(token_ids), size):
            tokens.extend(token_ids[start : start + size])
            if len(tokens) == self.block_size:
                (last,) = hash_blocks(tokens, self.block_size, last)
                del tokens[:]
            pages.append(last + tokens.tobytes())
        return self._hold(zip(hashes, pages, strict=True), tier)

    def copy(self, hashes: Sequence[EngineHash], tier: Tier) -> Stored:
        """For pages that reach a tier from another, whose events need not repeat their tokens."""
        return self._hold(((h, page) for h in hashes if (page := self._find(h))), tier)

    def remove(self, hashes: Sequence[EngineHash], tier: Tier = "device") -> Removed:
        gone = []
        for theirs in hashes:
            if tier == "device" and (spare := self._spare_copies.pop(theirs, 0)):
                if spare > 1:
                    self._spare_copies[theirs] = spare - 1
            elif len(page := self._pages[tier].pop(theirs, b"")) == DIGEST_BYTES:
                gone.append(BlockHash(page))
        return Removed(gone, tier)

    def clear(self) -> Cleared:
        for pages in self._pages.values():
            pages.clear()
        self._spare_copies.clear()
        return Cleared()

    def _find(self, theirs: EngineHash) -> bytes | None:
        return next((pages[theirs] for pages in self._pages.values() if theirs in pages), None)

    def _hold(self, pages: Iterable[tuple[EngineHash, bytes]], tier: Tier) -> Stored:
        held, blocks = self._pages[tier], []
        for theirs, page in pages:
            if tier == "device" and theirs in held:
                self._spare_copies[theirs] += 1
            held[theirs] = page
            if len(page) == DIGEST_BYTES:
                blocks.append(BlockHash(page))
        return Stored(blocks, tier)


def with_unplaced(loads: Iterable[RankLoad], ranks: Iterable[HashTranslator]) -> list[RankLoad]:
    pairs = zip(loads, ranks, strict=True)
    return [replace(load, unplaced_pages=rank.unplaced_pages) for load, rank in pairs]
