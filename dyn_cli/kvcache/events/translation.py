"""Translates an engine's KV events from its own block hashes to dyn's.

Every engine hashes prefixes in its own way, so the router cannot compute an engine's hashes from a
prompt. But a store event also carries the tokens and the parent's hash. From those, the translator
computes dyn's hash, and remembers the pair for later children and removals.

Here a *page* is the engine's unit of caching, and a *block* is the router's. They are the same
unless pages have fewer than 16 tokens, as with SGLang's default of 1. Consecutive pages are then
merged into one block, which spares the router a hash for every token:

    pages of 4 tokens    [ a ][ b ][ c ][ d ][ e ][ f ]
    blocks of 16         [      block 0     ][ partial

Page d maps to the hash of block 0, and that block counts as cached exactly as long as d is. Every
other page maps to a `_PartialBlock`, because a later event may continue or branch from any page.
"""

import sys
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
    hash_with_media,
    root_hash,
)
from dyn_cli.core.engine import RankLoad
from dyn_cli.core.media import MediaSpan

MIN_BLOCK_SIZE = 16
_TOKEN_BYTES = array("I").itemsize

EngineHash = int | bytes
"""An engine's hash of a page. dyn uses it only as a key, to find a parent or a removed page."""


class _PartialBlock(NamedTuple):
    """The pages of one event that end inside one block.

    They share this record, since one record for each would cost too much with pages of one token.
    """

    prefix: bytes
    """The hash of the last whole block, then the tokens that follow it, through the last page."""
    pages: Sequence[EngineHash]
    media: Sequence[MediaSpan] = ()
    """The media in this block, at positions that count from its start."""


_PageEntry = BlockHash | _PartialBlock
"""dyn's hash of the block that a page completes, or the partial block in which the page ends."""


class HashTranslator:
    """Turns one rank's KV events into dyn's, with the block hashes that the router computes.

    Call `store`, `copy`, `remove` or `clear` for each of the engine's events, and publish what they
    return. `page_size` is the number of tokens that one of the engine's hashes covers. Pages of
    fewer than `min_block_size` tokens are merged into blocks, so report the attribute `block_size`
    in `EngineInfo`. A merged block is stored and removed with its last page.

    The device may hold a page several times. The page counts as cached until its last copy is
    removed. The attribute `unplaced_pages` counts the pages that `store` had to leave out.
    """

    def __init__(self, page_size: int, *, min_block_size: int = MIN_BLOCK_SIZE) -> None:
        self._page_size = page_size
        self.block_size = page_size * -(-min_block_size // page_size)  # rounded up to whole pages
        self._pages: dict[CacheTier, dict[EngineHash, _PageEntry]] = {tier: {} for tier in TIERS}
        # How many pages complete each block. With EAGLE or MTP, an engine's hash also covers the
        # next token, so one block can have several engine hashes.
        self._block_ref_counts: dict[CacheTier, Counter[BlockHash]] = {
            tier: Counter() for tier in TIERS
        }
        self._extra_device_copies: Counter[EngineHash] = Counter()
        self.unplaced_pages = 0

    def store(
        self,
        hashes: Sequence[EngineHash],
        parent: EngineHash | None,
        token_ids: Sequence[int],
        cache_salt: str | None = None,
        adapter: str | None = None,
        tier: CacheTier = "device",
        media: Sequence[MediaSpan] = (),
    ) -> BlocksStored | None:
        """Record consecutive pages that follow `parent`, and return the blocks that they complete.

        `parent` is None at the start of a prompt. Only then are `cache_salt` and `adapter` used.
        `media` has the items that these pages overlap, at positions in `token_ids`.
        Return None if the parent is unknown, or if `token_ids` does not fill the pages exactly.
        """
        page_size, block_size = self._page_size, self.block_size
        prefix = root_hash(cache_salt, adapter) if parent is None else self._get_prefix(parent)
        if prefix is None or len(token_ids) != len(hashes) * page_size:
            self.unplaced_pages += len(hashes)
            return None
        # Start at the last block boundary, which may lie some pages before this event's first.
        last_block, tokens = BlockHash(prefix[:DIGEST_BYTES]), array("I", prefix[DIGEST_BYTES:])
        earlier_pages, pages_per_block = len(tokens) // page_size, block_size // page_size
        spans = [*self._get_earlier_media(parent, len(tokens)), *_shift(media, len(tokens))]
        tokens.fromlist(list(token_ids))
        blocks = hash_with_media(tokens, block_size, last_block, spans)
        entries: dict[EngineHash, _PageEntry] = {}
        for n, first_page in enumerate(range(-earlier_pages, len(hashes), pages_per_block)):
            last_page = first_page + pages_per_block - 1
            inner_pages = hashes[max(first_page, 0) : last_page]
            if inner_pages:
                inner_tokens = tokens[n * block_size : (n + 1) * block_size - page_size]
                inner_media = _shift(spans, -n * block_size, block_size) if spans else ()
                partial = _PartialBlock(
                    last_block + inner_tokens.tobytes(), inner_pages, inner_media
                )
                entries |= dict.fromkeys(inner_pages, partial)
            if n < len(blocks):
                last_block = entries[hashes[last_page]] = blocks[n]
        return self._add_pages(entries, tier)

    def block_of(self, engine_hash: EngineHash) -> BlockHash | None:
        """Return dyn's hash of the block that ends with this page, if the rank holds one."""
        entry = self._find_page(engine_hash)
        return None if isinstance(entry, _PartialBlock) else entry

    def copy(self, hashes: Sequence[EngineHash], tier: CacheTier) -> BlocksStored:
        """Record that pages which another tier holds are now in `tier` too.

        Use this for events that do not repeat the tokens. Unknown pages are skipped.
        """
        entries = {page: entry for page in hashes if (entry := self._find_page(page))}
        return self._add_pages(entries, tier)

    def remove(self, hashes: Sequence[EngineHash], tier: CacheTier = "device") -> BlocksRemoved:
        """Remove one copy of each page, and return the blocks that the tier no longer holds."""
        removed, entries, ref_counts = [], self._pages[tier], self._block_ref_counts[tier]
        extra_copies = self._extra_device_copies
        for page in hashes:
            if tier == "device" and page in extra_copies:
                extra_copies[page] -= 1
                if not extra_copies[page]:
                    del extra_copies[page]
                continue
            entry = entries.pop(page, None)
            if isinstance(entry, bytes):
                ref_counts[entry] -= 1
                if not ref_counts[entry]:
                    del ref_counts[entry]
                    removed.append(entry)
        return BlocksRemoved(removed, tier)

    def clear(self) -> AllBlocksCleared:
        """Forget every page in every tier."""
        for tier in TIERS:
            self._pages[tier].clear()
            self._block_ref_counts[tier].clear()
        self._extra_device_copies.clear()
        return AllBlocksCleared()

    def _find_page(self, page: EngineHash) -> _PageEntry | None:
        return next((entries[page] for entries in self._pages.values() if page in entries), None)

    def _get_prefix(self, page: EngineHash) -> bytes | None:
        """Return the hash of the last whole block up to this page, then the tokens after it."""
        entry = self._find_page(page)
        if not isinstance(entry, _PartialBlock):
            return entry
        later_pages = len(entry.pages) - 1 - entry.pages.index(page)
        return entry.prefix[: len(entry.prefix) - later_pages * self._page_size * _TOKEN_BYTES]

    def _get_earlier_media(self, page: EngineHash | None, num_tokens: int) -> list[MediaSpan]:
        """Return the media in the `num_tokens` between the last whole block and a page's end."""
        entry = None if page is None else self._find_page(page)
        return _shift(entry.media, 0, num_tokens) if isinstance(entry, _PartialBlock) else []

    def _add_pages(self, entries: dict[EngineHash, _PageEntry], tier: CacheTier) -> BlocksStored:
        held = self._pages[tier]
        repeated = {page for page in entries if page in held}
        if tier == "device":
            self._extra_device_copies.update(repeated)
        completed = {page: entry for page, entry in entries.items() if isinstance(entry, bytes)}
        self._block_ref_counts[tier].update(
            block_hash for page, block_hash in completed.items() if page not in repeated
        )
        held |= entries
        return BlocksStored(list(completed.values()), tier)


def _shift(media: Sequence[MediaSpan], offset: int, limit: int = sys.maxsize) -> list[MediaSpan]:
    """Move spans by `offset`, and keep what then lies between position 0 and `limit`."""
    moved = ((s.digest, max(s.start + offset, 0), min(s.end + offset, limit)) for s in media)
    return [MediaSpan(digest, start, end - start) for digest, start, end in moved if start < end]


def add_unplaced_counts(
    loads: Iterable[RankLoad], translators: Iterable[HashTranslator]
) -> list[RankLoad]:
    """Return each rank's load, with the count of unplaced pages from that rank's translator."""
    pairs = zip(loads, translators, strict=True)
    return [replace(load, unplaced_pages=translator.unplaced_pages) for load, translator in pairs]
