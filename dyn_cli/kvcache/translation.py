"""From an engine's own block hashes to dyn's."""

from array import array
from collections import Counter
from collections.abc import Sequence

from dyn_cli.core.blocks import (
    DIGEST_BYTES,
    BlockHash,
    Cleared,
    Removed,
    Stored,
    hash_blocks,
    root_hash,
)

EngineHash = int | bytes
"""Opaque: it only ties a removal to its store, and a page to its parent."""


class HashTranslator:
    """Follows one rank's cache. A page counts as held until its last copy is removed.

    Small pages are merged into blocks of `block_size`, which spares the router a hash per token.
    Such a block comes and goes with its last page.
    """

    def __init__(self, page_size: int, *, min_block_size: int = 16) -> None:
        self._page_size = page_size
        self.block_size = page_size * -(-min_block_size // page_size)
        # For each page: the hash of the last whole block, then the tokens that follow that block.
        self._pages: dict[EngineHash, bytes] = {}
        self._spare_copies: Counter[EngineHash] = Counter()

    def store(
        self,
        hashes: Sequence[EngineHash],
        parent: EngineHash | None,
        token_ids: Sequence[int],
        cache_salt: str | None = None,
        adapter: str | None = None,
    ) -> Stored | None:
        """None if the pages cannot be placed: their size is off, or their parent unknown."""
        size = self._page_size
        before = root_hash(cache_salt, adapter) if parent is None else self._pages.get(parent)
        if before is None or len(token_ids) != len(hashes) * size:
            return None
        last, tokens, stored = (
            BlockHash(before[:DIGEST_BYTES]),
            array("I", before[DIGEST_BYTES:]),
            [],
        )
        for n, theirs in enumerate(hashes):
            tokens.extend(token_ids[n * size : (n + 1) * size])
            if len(tokens) == self.block_size:
                (last,) = hash_blocks(tokens, self.block_size, last)
                stored.append(last)
                del tokens[:]
            if theirs in self._pages:
                self._spare_copies[theirs] += 1
            self._pages[theirs] = last + tokens.tobytes()
        return Stored(stored)

    def remove(self, hashes: Sequence[EngineHash]) -> Removed:
        gone = []
        for theirs in hashes:
            if spare := self._spare_copies.pop(theirs, 0):
                if spare > 1:
                    self._spare_copies[theirs] = spare - 1
            elif len(page := self._pages.pop(theirs, b"")) == DIGEST_BYTES:
                gone.append(BlockHash(page))
        return Removed(gone)

    def clear(self) -> Cleared:
        self._pages.clear()
        self._spare_copies.clear()
        return Cleared()
