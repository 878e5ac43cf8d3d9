"""Measures the router's decisions and its index. Run it with .venv/bin/python, on idle cores."""

import statistics
import time
from random import Random

from dyn_cli.core.blocks import BlocksRemoved, BlocksStored, hash_blocks, root_hash
from dyn_cli.core.routing import RouteTarget
from dyn_cli.router.policy import POLICIES
from dyn_cli.router.router import KvRouter

BLOCKS, BLOCK_SIZE, PROMPT_TOKENS, SHARED_TOKENS, ROUNDS = 2**20, 16, 4096, 1024, 1000


def measure(ranks: int) -> None:
    """Every rank holds the system prompt, one holds all the rest, and each has an open request."""
    random = Random(0)
    router = KvRouter(POLICIES["kv"], random)
    targets = [RouteTarget(f"worker-{n // 8}", n % 8) for n in range(ranks)]
    for target in targets:
        router.add(target, BLOCK_SIZE, BLOCKS // ranks)
    system = random.choices(range(50_000), k=SHARED_TOKENS)
    own_tokens = PROMPT_TOKENS - SHARED_TOKENS
    prompts, chains = [], []
    for n in range(BLOCKS * BLOCK_SIZE // own_tokens + 1):
        prompt = system + random.choices(range(50_000), k=own_tokens)
        chains.append((targets[n % ranks], hash_blocks(prompt, BLOCK_SIZE, root_hash())))
        prompts += [prompt] * (n < ROUNDS + ranks)

    def blocks_per_s(kind: type[BlocksStored | BlocksRemoved]) -> float:
        start = time.perf_counter()
        for target, hashes in chains:
            router.apply(target, [kind(hashes)])
        return sum(len(hashes) for _, hashes in chains) / (time.perf_counter() - start)

    stored = blocks_per_s(BlocksStored)
    for target, prompt in zip(targets, prompts[ROUNDS:], strict=True):
        router.reserve(router.choose([target], prompt))
    times: list[tuple[float, float, float]] = []
    for prompt in prompts[:ROUNDS]:
        start = time.perf_counter()
        quote = router.choose(targets, prompt)
        chosen = time.perf_counter()
        router.reserve(quote).release()
        released = time.perf_counter()
        hash_blocks(prompt, BLOCK_SIZE, root_hash())
        times.append((chosen - start, released - chosen, time.perf_counter() - released))
    decision, reservation, hashing = (statistics.median(t) * 1e6 for t in zip(*times, strict=True))
    print(
        f"{ranks} ranks: decision {decision:.0f} us, {decision / hashing:.1f} times its hashing; "
        f"booking and release {reservation:.0f} us; {stored / 1e6:.1f} million blocks stored a second, "
        f"{blocks_per_s(BlocksRemoved) / 1e6:.1f} million removed"
    )


if __name__ == "__main__":
    measure(64)
    measure(1024)
