"""The router's picture of the caches that have one block size."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Literal, NamedTuple

from dyn_cli.core.blocks import BlockHash, CacheEvent, CacheTier, hash_prompt
from dyn_cli.core.engine import CacheKnowledge
from dyn_cli.router.prediction import ApproximateIndex, InflightPrefixes
from dyn_cli.router.prefix_index import Depths, PrefixIndex, depth_of, slots_in

Source = Literal[CacheTier, "open"]

# What a token costs from each source, as a share of computing it.
PRICES: dict[Source, float] = {"device": 0, "open": 0, "host": 0.1, "disk": 0.2}


@dataclass(frozen=True, slots=True)
class PrefixMatch:
    """One prompt against all of those caches. Targets are known by their slots."""

    prompt_tokens: int
    block_size: int
    hashes: list[BlockHash]
    depths: dict[Source, Depths]
    prefill_tokens: list[float]
    """The work left on each target, with loading counted at its price."""

    def reach(self, slot: int) -> dict[Source, int]:
        return {
            source: self.block_size * depth_of(slot, found) for source, found in self.depths.items()
        }


class KvIndexer:
    def __init__(self, block_size: int) -> None:
        self._block_size = block_size
        self.index = PrefixIndex()
        self.open_prompts = InflightPrefixes()
        self.used_slots: set[int] = set()
        self._slots = 0

    def add(
        self, capacity_blocks: int, knowledge: CacheKnowledge, *, needs_checkpoints: bool = False
    ) -> "CacheView":
        slot = next(slot for slot in count() if slot not in self.used_slots)
        self.used_slots.add(slot)
        self._slots = max(self._slots, slot + 1)
        if needs_checkpoints:
            self.index.needs_checkpoints |= 1 << slot
        return CacheView(self, slot, capacity_blocks, knowledge)

    def drop(self, views: Sequence["CacheView"]) -> None:
        self.index.clear(sum(1 << view.slot for view in views))
        for view in views:
            view.keeps_prompts = False
            self.index.needs_checkpoints &= ~(1 << view.slot)
            self.open_prompts.drop(1 << view.slot)
            self.used_slots.remove(view.slot)

    def match(self, token_ids: Sequence[int], root: BlockHash) -> PrefixMatch:
        size, tokens = self._block_size, len(token_ids)
        # Engines always compute the last token, since its logits are not cached.
        hashes = hash_prompt(token_ids, size, root)[: (tokens - 1) // size]
        found: dict[Source, Depths] = {"open": self.open_prompts.overlap(hashes)}
        found.update(self.index.overlap(hashes).items())
        return PrefixMatch(tokens, size, hashes, found, self._work(tokens, found))

    def _work(self, tokens: int, found: Mapping[Source, Depths]) -> list[float]:
        """Targets fall into a few classes that hold the same, so this goes by sets."""
        classes = [_Class((1 << self._slots) - 1, 0, tokens)]
        for source, price in PRICES.items():
            for holders, depth in found.get(source, ()):
                saving = self._block_size * (1 - price)
                classes = [part for c in classes for part in c.split(holders, depth, saving)]
        classes.sort(key=lambda c: c.targets.bit_count())
        work = [classes.pop().work] * self._slots
        for rare in classes:
            for slot in slots_in(rare.targets):
                work[slot] = rare.work
        return work


class _Class(NamedTuple):
    targets: int
    depth: int
    work: float

    def split(self, holders: int, depth: int, saving_per_block: float) -> Iterator["_Class"]:
        deeper = self.targets & holders if depth > self.depth else 0
        if deeper:
            yield _Class(deeper, depth, self.work - saving_per_block * (depth - self.depth))
        if rest := self.targets ^ deeper:
            yield _Class(rest, self.depth, self.work)


class CacheView:
    """One target's part of the picture."""

    def __init__(
        self, caches: KvIndexer, slot: int, capacity_blocks: int, knowledge: CacheKnowledge
    ) -> None:
        self.slot = slot
        self._bit = 1 << slot
        self._caches = caches
        self.keeps_prompts = knowledge != "none"
        self._predicted = ApproximateIndex(capacity_blocks) if knowledge == "predicted" else None

    def blocks(self, tier: CacheTier) -> int:
        return self._caches.index.tiers[tier].counts[self._bit]

    def apply(self, events: Iterable[CacheEvent]) -> None:
        for event in events:
            self._caches.index.apply(self._bit, event)

    def open(self, hashes: Sequence[BlockHash]) -> Callable[[], None]:
        """Notes that a prompt was sent there. Call the result when its request has ended."""

        def close() -> None:
            if self.keeps_prompts:  # after `drop`, the slot may be another target's
                self._caches.open_prompts.remove(self._bit, hashes)

        if self.keeps_prompts:
            self._caches.open_prompts.add(self._bit, hashes)
        if self._predicted:
            self.apply(self._predicted.use(hashes))
        return close
