"""NVIDIA Dynamo's KV router, as its documentation defines it, to compare policies with.

    cost = scale * (blocks waiting for prefill + the prompt's uncached blocks) + active blocks

A block that several open requests share is active once, and each request also has a partial last
block of its own. Ties are broken at random.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from random import Random

from dyn_cli.core.blocks import BlockHash, CacheEvent, hash_blocks, root_hash
from dyn_cli.core.routing import LoadReservation, RouteTarget, TargetLoad
from dyn_cli.router.prefix_index import PrefixIndex, depth_of

SCALES = {"dynamo": 1, "dynamo-tuned": 10}


@dataclass(slots=True)
class _Member:
    slot: int
    load: TargetLoad = field(default_factory=TargetLoad)
    active: Counter[BlockHash] = field(default_factory=Counter)


class DynamoRouter:
    def __init__(
        self, scale: float, targets: Sequence[RouteTarget], block_size: int, random: Random
    ) -> None:
        self._scale = scale
        self._block_size = block_size
        self._random = random
        self._index = PrefixIndex()
        self._members = {target: _Member(slot) for slot, target in enumerate(targets)}

    def apply(self, target: RouteTarget, events: Iterable[CacheEvent]) -> None:
        for event in events:
            self._index.apply(1 << self._members[target].slot, event)

    def route(self, token_ids: Sequence[int]) -> tuple[RouteTarget, LoadReservation]:
        size = self._block_size
        hashes = hash_blocks(token_ids, size, root_hash())
        held = self._index.overlap(hashes).get("device", [])

        def uncached_tokens(member: _Member) -> int:
            return len(token_ids) - depth_of(member.slot, held) * size

        def cost(target: RouteTarget) -> tuple[float, float]:
            member = self._members[target]
            prefill_blocks = (member.load.prefill_tokens + uncached_tokens(member)) / size
            shared = sum(1 for _ in takewhile(member.active.__contains__, hashes))
            active_blocks = len(member.active) + member.load.requests + len(hashes) - shared
            return self._scale * prefill_blocks + active_blocks, self._random.random()

        member = self._members[target := min(self._members, key=cost)]
        member.active.update(hashes)

        def release() -> None:
            for block_hash in hashes:
                if others := member.active.pop(block_hash) - 1:
                    member.active[block_hash] = others

        return target, LoadReservation(
            member.load, uncached_tokens(member), len(token_ids), release
        )
