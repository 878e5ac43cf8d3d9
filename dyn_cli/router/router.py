"""One model's targets, with their caches and their load."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from random import Random

from dyn_cli.core.blocks import BlockHash, CacheEvent, hash_blocks, root_hash
from dyn_cli.core.target import Target
from dyn_cli.router.index import PrefixIndex
from dyn_cli.router.load import Booking, Load
from dyn_cli.router.policy import Policy, Quote

_PLAIN = root_hash()


class Router:
    def __init__(self, policy: Policy, random: Random) -> None:
        self._policy = policy
        self._random = random
        self._indexes: defaultdict[int, PrefixIndex] = defaultdict(PrefixIndex)  # by block size
        self._block_sizes: dict[Target, int] = {}
        self._loads: dict[Target, Load] = {}
        self._turn = 0

    def add(self, target: Target, block_size: int) -> None:
        self._block_sizes[target] = block_size
        self._loads[target] = Load()
        self._index(target).add(target)

    def drop(self, target: Target) -> None:
        self._index(target).drop(target)
        del self._block_sizes[target], self._loads[target]

    def apply(self, target: Target, events: Iterable[CacheEvent]) -> None:
        index = self._index(target)
        for event in events:
            index.apply(target, event)

    def load(self, target: Target) -> Load:
        return self._loads[target]

    def cached_blocks(self, target: Target) -> int:
        return self._index(target).cached_blocks(target)

    def quotes(
        self, targets: Sequence[Target], token_ids: Sequence[int], root: BlockHash = _PLAIN
    ) -> list[Quote]:
        cached_tokens = {}
        for size in {self._block_sizes[target] for target in targets}:
            # Engines always compute the last token, since its logits are not cached.
            hashes = hash_blocks(token_ids[:-1], size, root)
            for target, blocks in self._indexes[size].overlap_blocks(hashes).items():
                cached_tokens[target] = blocks * size
        return [Quote(t, len(token_ids), cached_tokens[t], self._loads[t]) for t in targets]

    def choose(
        self, targets: Sequence[Target], token_ids: Sequence[int], root: BlockHash = _PLAIN
    ) -> Quote:
        """Book the result before the next `await`, or a burst will pile onto one idle target."""
        return self._policy(self.quotes(targets, token_ids, root), self._random)

    def book(self, quote: Quote) -> Booking:
        self._turn += 1
        quote.load.last_turn = self._turn
        return Booking(quote.load, quote.prefill_tokens, quote.prompt_tokens)

    def _index(self, target: Target) -> PrefixIndex:
        return self._indexes[self._block_sizes[target]]
