"""From an engine's own block hashes to dyn's."""

from collections import Counter
from collections.abc import Sequence

from dyn_cli.core.blocks import BlockHash, Cleared, Removed, Stored, hash_blocks, root_hash

EngineHash = int | bytes
"""Opaque: it only ties a removal to its store, and a block to its parent."""


class HashTranslator:
    """Follows one rank's cache. A block counts as held until its last copy is removed."""

    def __init__(self, block_size: int) -> None:
        self._block_size = block_size
        self._ours: dict[EngineHash, BlockHash] = {}
        self._copies: Counter[EngineHash] = Counter()

    def store(
        self,
        hashes: Sequence[EngineHash],
        parent: EngineHash | None,
        token_ids: Sequence[int],
        cache_salt: str | None = None,
    ) -> Stored | None:
        """None if the blocks cannot be placed: their size is off, or their parent unknown."""
        start = root_hash(cache_salt) if parent is None else self._ours.get(parent)
        if start is None or len(token_ids) != len(hashes) * self._block_size:
            return None
        ours = hash_blocks(token_ids, self._block_size, start)
        self._ours.update(zip(hashes, ours, strict=True))
        self._copies.update(hashes)
        return Stored(ours)

    def remove(self, hashes: Sequence[EngineHash]) -> Removed:
        gone = []
        for theirs in hashes:
            if self._copies[theirs] > 1:
                self._copies[theirs] -= 1
            elif theirs in self._ours:
                del self._copies[theirs]
                gone.append(self._ours.pop(theirs))
        return Removed(gone)

    def clear(self) -> Cleared:
        self._ours.clear()
        self._copies.clear()
        return Cleared()
