"""The router's prefix matching and its policies, with four targets and blocks of ten tokens."""

import math
from collections import Counter, deque
from itertools import takewhile
from random import Random

import pytest

from dyn_cli.core.blocks import (
    TIERS,
    AllBlocksCleared,
    BlocksRemoved,
    BlocksStored,
    CacheIdentity,
    hash_blocks,
    root_hash,
)
from dyn_cli.core.routing import RouteTarget, TargetLoad
from dyn_cli.router.policy import POLICIES
from dyn_cli.router.router import KvRouter

TARGETS = [RouteTarget(worker, rank) for worker in "ab" for rank in (0, 1)]
PROMPT = list(range(101))


def make_router(policy="kv", block_size=10, blocks=1000, knowledge="events", seed=0):
    router = KvRouter(POLICIES[policy], Random(seed))
    for target in TARGETS:
        router.add(target, block_size, blocks, knowledge)
    return router


def cache_prompt(router, target, token_ids, block_size=10, tier="device", root=None):
    hashes = hash_blocks(token_ids, block_size, root or root_hash())
    router.apply(target, [BlocksStored(hashes, tier)])


def route(router, token_ids, targets=TARGETS):
    candidate = router.choose(targets, token_ids)
    return candidate.target, router.reserve(candidate)


def list_cached_tokens(router, targets, token_ids):
    return [candidate.cached_tokens for candidate in router.score_targets(targets, token_ids)]


class TestPrefixMatching:
    def test_the_rank_that_holds_the_prefix_gets_the_prompt(self):
        router = make_router()
        cache_prompt(router, RouteTarget("a", 0), PROMPT[:30])
        cache_prompt(router, RouteTarget("b", 1), PROMPT[:70])
        candidate = router.choose(TARGETS, PROMPT)
        assert candidate.target == RouteTarget("b", 1)
        assert (candidate.cached_tokens, candidate.prefill_tokens) == (70, 31)

    def test_the_last_token_is_never_cached(self):
        router = make_router()
        cache_prompt(router, TARGETS[0], PROMPT)
        assert router.choose(TARGETS, PROMPT[:100]).cached_tokens == 90

    def test_each_salt_and_adapter_matches_only_itself(self):
        keys = [(None, None), (None, "A"), (None, "B"), ("A", None), ("B", None), ("A", "A")]
        for held in keys:
            router = make_router()
            cache_prompt(router, TARGETS[0], PROMPT, root=root_hash(*held))
            found = [
                key
                for key in keys
                if router.choose(TARGETS, PROMPT, CacheIdentity(*key)).cached_tokens
            ]
            assert found == [held]

    def test_block_sizes_may_differ_between_targets(self):
        router, other = make_router(), RouteTarget("c", 0)
        router.add(other, 48, 1000)
        cache_prompt(router, other, PROMPT, 48)
        assert list_cached_tokens(router, [TARGETS[0], other], PROMPT) == [0, 96]
        router.drop(other)
        router.add(other, 48, 1000)
        assert list_cached_tokens(router, [other], PROMPT) == [0]

    def test_a_faster_tier_costs_less_and_a_slower_tier_extends_its_match(self):
        router = make_router()
        for target, tier in zip(TARGETS[1:], TIERS, strict=True):
            cache_prompt(router, target, PROMPT, tier=tier)
        cache_prompt(router, TARGETS[0], PROMPT[:30])
        router.apply(TARGETS[0], [BlocksStored(hash_blocks(PROMPT, 10, root_hash())[3:5], "host")])
        mixed, device, host, disk = router.score_targets(TARGETS, PROMPT)
        assert (mixed.matched_tokens["device"], mixed.cached_tokens, disk.cached_tokens) == (
            30,
            50,
            100,
        )
        assert device.cost < host.cost < disk.cost < mixed.cost

    def test_a_target_that_is_added_again_is_unaffected_by_its_old_blocks_and_requests(self):
        router = make_router()
        cache_prompt(router, TARGETS[0], PROMPT)
        _, reservation = route(router, PROMPT)
        router.drop(TARGETS[0])
        router.add(TARGETS[0], 10, 1000)
        reservation.release()
        assert router.choose(TARGETS, PROMPT).cached_tokens == 0
        assert router.get_stats(TARGETS[0]).load == TargetLoad()

    def test_dropping_a_workers_ranks_removes_only_their_blocks(self):
        router = make_router()
        for target in TARGETS:
            cache_prompt(router, target, PROMPT)
        router.drop(*TARGETS[:2])
        router.add(TARGETS[1], 10, 1000)
        assert list_cached_tokens(router, TARGETS[1:], PROMPT) == [0, 100, 100]

    def test_without_events_the_latest_prompts_are_predicted_up_to_the_caches_capacity(self):
        router = make_router(blocks=15, knowledge="predicted")
        for prompt in (PROMPT, [7] * 101):
            route(router, prompt, TARGETS[:1])[1].release()
        assert router.count_cached_blocks(TARGETS[0]) == 15
        assert router.choose(TARGETS[:1], PROMPT).cached_tokens == 50
        assert router.choose(TARGETS[:1], [7] * 101).cached_tokens == 100

    def test_an_engine_without_a_prefix_cache_matches_nothing(self):
        router = make_router(knowledge="none")
        route(router, PROMPT)
        assert router.choose(TARGETS, PROMPT).cached_tokens == 0

    def test_a_long_prompt_matches_to_the_block_wherever_each_prefix_ends(self):
        random, prompt = Random(2), list(range(201))
        hashes = hash_blocks(prompt[:-1], 1, root_hash())
        for _ in range(200):
            router = make_router(block_size=1, blocks=0)
            ends = [random.choice([0, 31, 32, 33, 64, 200, random.randrange(200)]) for _ in TARGETS]
            for target, end in zip(TARGETS, ends, strict=True):
                split = random.randint(0, end)
                stored = [BlocksStored(hashes[:split]), BlocksStored(hashes[split:end], "host")]
                router.apply(target, stored)
            assert [c.cached_tokens for c in router.score_targets(TARGETS, prompt)] == ends

    def test_the_choice_has_the_lowest_of_all_costs_under_any_load(self):
        random, router = Random(3), make_router()
        for _ in range(300):
            prompt = [random.randrange(3)] * random.randrange(1, 200) + [random.randrange(99)] * 40
            chosen = router.choose(TARGETS, prompt)
            assert chosen.cost == min(c.cost for c in router.score_targets(TARGETS, prompt))
            router.reserve(chosen)

    def test_matches_and_costs_agree_with_plain_sets_under_random_events(self):
        random, router = Random(1), make_router(block_size=1, blocks=0)
        held = {(target, tier): set() for target in TARGETS for tier in TIERS}

        def count_leading_blocks(target, tiers, hashes):
            blocks = set().union(*(held[target, tier] for tier in tiers))
            return len(list(takewhile(blocks.__contains__, hashes)))

        for _ in range(3000):
            target, tier = random.choice(TARGETS), random.choice(TIERS)
            prompt = random.choices([0, 1], k=6)
            hashes, roll = hash_blocks(prompt[:-1], 1, root_hash()), random.random()
            if roll < 0.3:
                stored = hashes[random.randrange(3) :]
                router.apply(target, [BlocksStored(stored, tier)])
                held[target, tier] |= set(stored)
            elif roll < 0.95:
                removed = random.sample(hashes, 2)
                router.apply(target, [BlocksRemoved(removed, tier)])
                held[target, tier] -= set(removed)
            else:
                if roll < 0.98:
                    router.apply(target, [AllBlocksCleared()])
                else:
                    router.drop(target)
                    router.add(target, 1, 0)
                held |= {(target, tier): set() for tier in TIERS}
            assert router.count_cached_blocks(target, tier) == len(held[target, tier])
            for candidate in router.score_targets(TARGETS, prompt):
                device, host, disk = (
                    count_leading_blocks(candidate.target, TIERS[:n], hashes) for n in (1, 2, 3)
                )
                prefill = 6 - device - 0.9 * (host - device) - 0.8 * (disk - host)
                assert candidate.cached_tokens == disk
                assert math.isclose(candidate.cost, 2 * prefill)

    def test_a_hybrid_model_matches_only_up_to_its_last_checkpoint(self):
        router, hybrid = make_router(), RouteTarget("c", 0)
        router.add(hybrid, 10, 1000, needs_checkpoints=True)
        hashes = hash_blocks(PROMPT, 10, root_hash())
        router.apply(hybrid, [BlocksStored(hashes, checkpoints=[hashes[1], hashes[6]])])
        assert list_cached_tokens(router, [hybrid], PROMPT) == [70]

        router.drop(hybrid)
        router.add(hybrid, 10, 1000)  # in the same slot
        cache_prompt(router, hybrid, PROMPT)
        assert list_cached_tokens(router, [hybrid], PROMPT) == [100]

    @pytest.mark.parametrize("shared_blocks", [1, 16, 17, 100, 333])
    def test_a_prompt_in_flight_is_matched_to_within_an_eighth(self, shared_blocks):
        router = make_router()
        target, _ = route(router, [7] * 4001)
        matched = router.choose([target], [7] * 10 * shared_blocks + [8] * 99).cached_tokens
        assert matched <= 10 * shared_blocks <= matched * 9 / 8


class TestPolicy:
    def test_a_burst_spreads_beyond_the_one_warm_target_and_leaves_no_load(self):
        router = make_router()
        cache_prompt(router, TARGETS[0], PROMPT)
        sent = [route(router, [*PROMPT, n]) for n in range(64)]
        counts = Counter(target for target, _ in sent)
        assert len(counts) == 4
        assert max(counts.values()) <= 1.3 * 16
        for _, reservation in sent * 2:  # releasing twice is harmless
            reservation.release()
        assert all(router.get_stats(target).load == TargetLoad() for target in TARGETS)
        assert [
            candidate.matched_tokens["open"] for candidate in router.score_targets(TARGETS, PROMPT)
        ] == [0] * 4

    def test_a_small_burst_computes_its_new_prefix_once(self):
        router, prefix = make_router(), [7] * 4000
        assert len({route(router, [*prefix, *[n] * 50])[0] for n in range(4)}) == 1

    def test_a_long_queue_outweighs_a_cached_prefix(self):
        router = make_router()
        cache_prompt(router, TARGETS[0], PROMPT)
        _, reservation = route(router, [7] * 1000, TARGETS[:1])
        assert router.choose(TARGETS, PROMPT).target != TARGETS[0]
        reservation.finish_prefill()
        assert router.choose(TARGETS, PROMPT).target == TARGETS[0]

    def test_a_new_prompt_goes_where_it_evicts_nothing(self):
        router = make_router(blocks=10)
        for n, target in enumerate(TARGETS):
            route(router, [n] * 101, [target])[1].release()
            cache_prompt(router, target, [n] * 100 if n != 2 else [])
        assert router.choose(TARGETS, PROMPT).target == TARGETS[2]

    def test_a_popular_prefix_spreads_although_nothing_waits(self):
        router, picks, decoding = make_router(), Counter(), deque()
        for n in range(400):
            target, reservation = route(router, [*PROMPT, n])
            cache_prompt(router, target, PROMPT)
            reservation.finish_prefill()
            decoding.append(reservation)
            if len(decoding) > 8:
                decoding.popleft().release()
            picks[target] += 1
        assert max(picks.values()) <= 1.3 * 100

    def test_a_single_user_stays_on_the_target_with_their_prefix(self):
        router = make_router()
        cache_prompt(router, TARGETS[0], PROMPT)
        for _ in range(100):
            target, reservation = route(router, PROMPT)
            reservation.release()
            assert target == TARGETS[0]

    @pytest.mark.parametrize("option", ["pinned", "shares_prefill"])
    def test_pinned_requests_and_extra_choices_drive_no_conversation_from_its_cache(self, option):
        router = make_router()
        cache_prompt(router, TARGETS[0], PROMPT)
        reservations = [
            router.reserve(router.choose(TARGETS[:1], PROMPT), **{option: True}) for _ in range(99)
        ]
        for reservation in reservations[1:]:
            reservation.release()
        assert router.choose(TARGETS, PROMPT).target == TARGETS[0]

    def test_turns_stay_with_their_caches_when_one_of_several_frontends_sees_a_few_together(self):
        router = make_router()
        histories = [[n] * 300 for n in range(7)]
        for target in TARGETS:
            router.update_other_load(target, TargetLoad(), 3)
        for history in histories:
            cache_prompt(router, TARGETS[0], history)
        picks = {route(router, [*history, *[99] * 40])[0] for history in histories}
        assert picks == {TARGETS[0]}

    def test_frontends_spread_a_burst_before_they_learn_of_each_others_load(self):
        def count_picks(other_frontends):
            counts = Counter()
            for seed in range(8):
                router = make_router(seed=seed)
                cache_prompt(router, TARGETS[0], PROMPT)
                for target in TARGETS:
                    router.update_other_load(target, TargetLoad(), other_frontends)
                counts.update(route(router, [*PROMPT, *[n] * 20])[0] for n in range(4))
            return counts

        assert count_picks(0) == {TARGETS[0]: 32}
        picks = count_picks(7)
        assert len(picks) == 4
        assert picks[TARGETS[0]] <= 16

    @pytest.mark.parametrize("policy", ["kv", "least-loaded"])
    def test_targets_that_other_frontends_have_loaded_are_avoided(self, policy):
        router = make_router(policy)
        for target in TARGETS[:3]:
            router.update_other_load(target, TargetLoad(1, 100, 100), 1)
        assert router.choose(TARGETS, PROMPT).target == TARGETS[3]

    @pytest.mark.parametrize("policy", ["kv", "round-robin", "least-loaded"])
    def test_idle_cold_targets_take_turns(self, policy):
        router, picks = make_router(policy), Counter()
        for _ in range(8):
            target, reservation = route(router, PROMPT)
            reservation.release()
            picks[target] += 1
        assert picks == dict.fromkeys(TARGETS, 2)

    def test_the_random_policy_ignores_the_cache(self):
        router = make_router("random")
        cache_prompt(router, TARGETS[0], PROMPT)
        assert {router.choose(TARGETS, PROMPT).target for _ in range(64)} == set(TARGETS)


@pytest.mark.parametrize(("actual", "warnings"), [(100, 0), (90, 0), (0, 1)])
def test_drift_is_reported_once_and_clears_when_predictions_hold_again(actual, warnings):
    router = make_router()
    cache_prompt(router, TARGETS[0], PROMPT)
    candidate, drift = router.choose(TARGETS, PROMPT), router.get_drift(TARGETS[0])
    assert sum(router.record_cached_tokens(candidate, actual) for _ in range(96)) == warnings
    assert (drift.predicted_tokens, drift.actual_tokens) == (9600, 96 * actual)
    for _ in range(32):
        router.record_cached_tokens(candidate, 100)
    assert not drift.is_drifting
