"""Time the router's decisions and its index updates, with a million blocks indexed.

Every rank holds the system prompt and has one request in flight. Exactly one rank holds the rest of
each 4,096-token prompt. The router hashes that rest for the first decision, and remembers the
hashes for the second, as it does for a conversation's next turn.
"""

import statistics
import time
from random import Random

from benchmarks.support.console import build_parser
from dyn_cli.core.blocks import BlocksRemoved, BlocksStored, hash_blocks, root_hash
from dyn_cli.core.packed import pack_tokens
from dyn_cli.core.routing import RouteTarget
from dyn_cli.router.policy import POLICIES
from dyn_cli.router.router import KvRouter

RANK_COUNTS = (64, 1024)
INDEXED_BLOCKS = 2**20
BLOCK_SIZE = 16
SHARED_TOKENS = 1024
UNIQUE_TOKENS = 3072
DECISIONS = 1000


def measure_router(num_ranks: int) -> None:
    random = Random(0)
    router = KvRouter(POLICIES["kv"], random)
    targets = [RouteTarget(f"worker-{n // 8}", n % 8) for n in range(num_ranks)]
    for target in targets:
        router.add(target, BLOCK_SIZE, INDEXED_BLOCKS // num_ranks)
    system_prompt = random.choices(range(50_000), k=SHARED_TOKENS)
    prompts, cached_prompts = [], []
    for n in range(INDEXED_BLOCKS * BLOCK_SIZE // UNIQUE_TOKENS + 1):
        prompt = system_prompt + random.choices(range(50_000), k=UNIQUE_TOKENS)
        hashes = hash_blocks(prompt, BLOCK_SIZE, root_hash())
        cached_prompts.append((targets[n % num_ranks], hashes))
        if n < DECISIONS + num_ranks:
            prompts.append(pack_tokens(prompt))  # as a frontend holds it

    def measure_blocks_per_s(event_type: type[BlocksStored | BlocksRemoved]) -> float:
        start = time.perf_counter()
        for target, hashes in cached_prompts:
            router.apply(target, [event_type(hashes)])
        return sum(len(hashes) for _, hashes in cached_prompts) / (time.perf_counter() - start)

    stored_per_s = measure_blocks_per_s(BlocksStored)
    for target, prompt in zip(targets, prompts[DECISIONS:], strict=True):
        router.reserve(router.choose([target], prompt))
    times: list[tuple[float, ...]] = []
    for prompt in prompts[:DECISIONS]:
        start = time.perf_counter()
        candidate = router.choose(targets, prompt)
        chosen = time.perf_counter()
        router.reserve(candidate).release()
        released = time.perf_counter()
        hash_blocks(prompt, BLOCK_SIZE, root_hash())
        hashed = time.perf_counter()
        router.choose(targets, prompt)
        again_s = time.perf_counter() - hashed
        times.append((chosen - start, released - chosen, hashed - released, again_s))
    decision_us, reservation_us, hashing_us, again_us = (
        statistics.median(column) * 1e6 for column in zip(*times, strict=True)
    )
    removed_per_s = measure_blocks_per_s(BlocksRemoved)
    print(
        f"{num_ranks} ranks:",
        f"one decision: {decision_us:.0f} us, {decision_us / hashing_us:.1f} times hashing alone",
        f"a second decision for the same prompt: {again_us:.0f} us",
        f"reserving and releasing its load: {reservation_us:.0f} us",
        f"storing in the index: {stored_per_s / 1e6:.1f} million blocks/s",
        f"removing from the index: {removed_per_s / 1e6:.1f} million blocks/s",
        sep="\n  ",
    )


def main(argv: list[str]) -> None:
    build_parser("router-speed", __doc__).parse_args(argv)
    for num_ranks in RANK_COUNTS:
        measure_router(num_ranks)
