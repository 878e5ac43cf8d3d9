"""A reimplementation of NVIDIA Dynamo's KV router from its documentation, to compare dyn's with.

    cost = prefill_weight * (blocks awaiting prefill + the prompt's uncached blocks) + active blocks

A block that several running requests share counts as active once, and each request also has a
partial last block of its own. Ties are broken at random.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from random import Random

from dyn_cli.core.blocks import BlockHash, CacheEvent, hash_blocks, root_hash
from dyn_cli.core.routing import LoadReservation, RouteTarget, TargetLoad
from dyn_cli.router.prefix_index import PrefixIndex, get_depth

DYNAMO_PREFILL_WEIGHTS = {"dynamo": 1, "dynamo-tuned": 10}
"""The weight for each `--policy`. 1 is Dynamo's default."""


@dataclass(slots=True)
class _DynamoTarget:
    """The load that the router tracks for one rank."""

    slot: int
    """The rank's bit position in the prefix index."""
    load: TargetLoad = field(default_factory=TargetLoad)
    active_blocks: Counter[BlockHash] = field(default_factory=Counter)
    """The number of running requests that use each block."""


class DynamoRouter:
    """Routes each request to the rank with the lowest cost."""

    def __init__(
        self, prefill_weight: float, targets: Sequence[RouteTarget], block_size: int, random: Random
    ) -> None:
        self._prefill_weight = prefill_weight
        self._block_size = block_size
        self._random = random
        self._index = PrefixIndex()
        self._states = {target: _DynamoTarget(slot) for slot, target in enumerate(targets)}

    def apply_events(self, target: RouteTarget, events: Iterable[CacheEvent]) -> None:
        for event in events:
            self._index.apply(1 << self._states[target].slot, event)

    def has_room(self) -> bool:
        return True  # by default, Dynamo routes each request as it arrives

    def route(self, token_ids: Sequence[int]) -> tuple[RouteTarget, LoadReservation]:
        block_size = self._block_size
        hashes = hash_blocks(token_ids, block_size, root_hash())
        owners = self._index.overlap(hashes).get("device", [])

        def count_uncached_tokens(state: _DynamoTarget) -> int:
            return len(token_ids) - get_depth(state.slot, owners) * block_size

        def compute_cost(target: RouteTarget) -> tuple[float, float]:
            state = self._states[target]
            prefill_blocks = (state.load.prefill_tokens + count_uncached_tokens(state)) / block_size
            shared = sum(1 for _ in takewhile(state.active_blocks.__contains__, hashes))
            active_blocks = len(state.active_blocks) + state.load.requests + len(hashes) - shared
            return self._prefill_weight * prefill_blocks + active_blocks, self._random.random()

        target = min(self._states, key=compute_cost)
        state = self._states[target]
        state.active_blocks.update(hashes)

        def release_blocks() -> None:
            for block_hash in hashes:
                other_users = state.active_blocks.pop(block_hash) - 1
                if other_users:
                    state.active_blocks[block_hash] = other_users

        uncached_tokens = count_uncached_tokens(state)
        return target, LoadReservation(state.load, uncached_tokens, len(token_ids), release_blocks)
