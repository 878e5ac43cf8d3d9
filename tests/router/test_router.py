from collections import Counter
from random import Random

import pytest

from dyn_cli.core.blocks import Cleared, Removed, Stored, hash_blocks, root_hash
from dyn_cli.core.target import Target
from dyn_cli.router.index import PrefixIndex
from dyn_cli.router.load import Load
from dyn_cli.router.policy import POLICIES
from dyn_cli.router.router import Router

TARGETS = [Target(worker, rank) for worker in "ab" for rank in (0, 1)]
PROMPT = list(range(101))


def router_with(policy="kv", block_size=10):
    router = Router(POLICIES[policy], Random(0))
    for target in TARGETS:
        router.add(target, block_size)
    return router


def warm(router, target, tokens, block_size=10):
    router.apply(target, [Stored(hash_blocks(tokens, block_size, root_hash()))])


def test_the_longest_prefix_wins():
    router = router_with()
    warm(router, TARGETS[1], PROMPT[:30])
    warm(router, TARGETS[3], PROMPT[:50])
    quote = router.choose(TARGETS, PROMPT)
    assert (quote.target, quote.cached_tokens) == (TARGETS[3], 50)


def test_the_last_token_never_counts_as_cached():
    router = router_with()
    warm(router, TARGETS[0], PROMPT)
    assert router.choose(TARGETS, PROMPT[:100]).cached_tokens == 90


def test_another_salt_matches_nothing():
    router = router_with()
    warm(router, TARGETS[0], PROMPT)
    assert router.choose(TARGETS, PROMPT, root_hash("tenant")).cached_tokens == 0


def test_block_sizes_may_differ_between_targets():
    router, other = router_with(), Target("c", 0)
    router.add(other, 48)
    warm(router, other, PROMPT, 48)
    assert [q.cached_tokens for q in router.quotes([TARGETS[0], other], PROMPT)] == [0, 96]


def test_a_burst_spreads_beyond_the_one_warm_target_and_leaves_no_load():
    router = router_with()
    warm(router, TARGETS[0], PROMPT)
    bookings = [router.book(router.choose(TARGETS, PROMPT)) for _ in range(64)]
    assert all(router.load(target).requests for target in TARGETS)
    for booking in bookings * 2:
        booking.release()
    assert all(
        (q.load.requests, q.cost) == (0, q.prefill_tokens) for q in router.quotes(TARGETS, PROMPT)
    )


@pytest.mark.parametrize("policy", ["kv", "round-robin", "least-loaded"])
def test_idle_cold_targets_take_turns(policy):
    router, picks = router_with(policy), Counter()
    for _ in range(8):
        quote = router.choose(TARGETS, PROMPT)
        router.book(quote).release()
        picks[quote.target] += 1
    assert picks == dict.fromkeys(TARGETS, 2)


def test_a_target_that_returns_starts_empty():
    router = router_with()
    warm(router, TARGETS[0], PROMPT)
    router.book(router.choose(TARGETS, PROMPT))
    router.drop(TARGETS[0])
    router.add(TARGETS[0], 10)
    assert (router.choose(TARGETS, PROMPT).cached_tokens, router.load(TARGETS[0])) == (0, Load())


def test_the_index_agrees_with_plain_sets_under_random_events():
    random, index = Random(1), PrefixIndex()
    held = {target: set() for target in TARGETS}
    for target in TARGETS:
        index.add(target)
    for _ in range(2000):
        target = random.choice(TARGETS)
        chain = hash_blocks(random.choices([0, 1], k=5), 1, root_hash())
        if (roll := random.random()) < 0.5:
            index.apply(target, Stored(chain))
            held[target] |= set(chain)
        elif roll < 0.97:
            index.apply(target, Removed(gone := random.sample(chain, 2)))
            held[target] -= set(gone)
        else:
            index.apply(target, Cleared())
            held[target] = set()
        assert index.cached_blocks(target) == len(held[target])
        assert index.overlap_blocks(chain) == {
            t: [*(h in blocks for h in chain), False].index(False) for t, blocks in held.items()
        }
