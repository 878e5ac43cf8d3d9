from collections import Counter, deque
from random import Random

import pytest

from dyn_cli.core.blocks import (
    TIERS,
    AllBlocksCleared,
    BlocksRemoved,
    BlocksStored,
    hash_blocks,
    root_hash,
)
from dyn_cli.core.routing import RouteTarget, TargetLoad
from dyn_cli.router.policy import POLICIES
from dyn_cli.router.router import KvRouter

TARGETS = [RouteTarget(worker, rank) for worker in "ab" for rank in (0, 1)]
PROMPT = list(range(101))


def router_with(policy="kv", block_size=10, blocks=1000, knowledge="events", seed=0):
    router = KvRouter(POLICIES[policy], Random(seed))
    for target in TARGETS:
        router.add(target, block_size, blocks, knowledge)
    return router


def warm(router, target, token_ids, block_size=10, tier="device", root=None):
    router.apply(
        target, [BlocksStored(hash_blocks(token_ids, block_size, root or root_hash()), tier)]
    )


def send(router, token_ids, targets=TARGETS):
    quote = router.choose(targets, token_ids)
    return quote.target, router.reserve(quote)


class TestWhatIsHeld:
    def test_the_rank_that_holds_the_prefix_gets_the_prompt(self):
        router = router_with()
        warm(router, RouteTarget("a", 0), PROMPT[:30])
        warm(router, RouteTarget("b", 1), PROMPT[:70])
        quote = router.choose(TARGETS, PROMPT)
        assert (quote.target, quote.cached_tokens, quote.prefill_tokens) == (("b", 1), 70, 31)

    def test_the_last_token_is_never_cached(self):
        router = router_with()
        warm(router, TARGETS[0], PROMPT)
        assert router.choose(TARGETS, PROMPT[:100]).cached_tokens == 90

    def test_each_salt_and_adapter_matches_only_itself(self):
        keys = [(None, None), (None, "A"), (None, "B"), ("A", None), ("B", None), ("A", "A")]
        for held in keys:
            warm(router := router_with(), TARGETS[0], PROMPT, root=root_hash(*held))
            found = [
                key for key in keys if router.choose(TARGETS, PROMPT, root_hash(*key)).cached_tokens
            ]
            assert found == [held]

    def test_block_sizes_may_differ_between_targets(self):
        router, other = router_with(), RouteTarget("c", 0)
        router.add(other, 48, 1000)
        warm(router, other, PROMPT, 48)
        assert [q.cached_tokens for q in router.score_targets([TARGETS[0], other], PROMPT)] == [
            0,
            96,
        ]

    def test_a_faster_tier_is_worth_more_and_a_slower_one_continues_it(self):
        router = router_with()
        for target, tier in zip(TARGETS[1:], TIERS, strict=True):
            warm(router, target, PROMPT, tier=tier)
        warm(router, TARGETS[0], PROMPT[:30])
        router.apply(TARGETS[0], [BlocksStored(hash_blocks(PROMPT, 10, root_hash())[3:5], "host")])
        mixed, device, host, disk = router.score_targets(TARGETS, PROMPT)
        assert (mixed.reach["device"], mixed.cached_tokens, disk.cached_tokens) == (30, 50, 100)
        assert device.cost < host.cost < disk.cost < mixed.cost

    def test_a_target_that_returns_starts_empty_whatever_ends_later(self):
        router = router_with()
        warm(router, TARGETS[0], PROMPT)
        _, reservation = send(router, PROMPT)
        router.drop(TARGETS[0])
        router.add(TARGETS[0], 10, 1000)
        reservation.release()
        assert router.choose(TARGETS, PROMPT).cached_tokens == 0
        assert router.get_stats(TARGETS[0]).load == TargetLoad()

    def test_a_workers_ranks_leave_together_and_take_only_their_own(self):
        router = router_with()
        for target in TARGETS:
            warm(router, target, PROMPT)
        router.drop(*TARGETS[:2])
        router.add(TARGETS[1], 10, 1000)
        assert [quote.cached_tokens for quote in router.score_targets(TARGETS[1:], PROMPT)] == [
            0,
            100,
            100,
        ]

    def test_without_events_it_predicts_within_the_engines_capacity(self):
        router = router_with(blocks=15, knowledge="predicted")
        for prompt in (PROMPT, [7] * 101):
            send(router, prompt, TARGETS[:1])[1].release()
        assert router.cached_blocks(TARGETS[0]) == 15
        assert [router.choose(TARGETS[:1], p).cached_tokens for p in (PROMPT, [7] * 101)] == [
            50,
            100,
        ]

    def test_an_engine_without_a_cache_is_credited_with_nothing(self):
        send(router := router_with(knowledge="none"), PROMPT)
        assert router.choose(TARGETS, PROMPT).cached_tokens == 0

    def test_the_index_agrees_with_plain_sets_under_random_events(self):
        random, router = Random(1), router_with(block_size=1, blocks=0)
        held = {(target, tier): set() for target in TARGETS for tier in TIERS}
        for _ in range(3000):
            target, tier = random.choice(TARGETS), random.choice(TIERS)
            prompt = random.choices([0, 1], k=6)
            chain = hash_blocks(prompt[:-1], 1, root_hash())
            if (roll := random.random()) < 0.3:
                router.apply(target, [BlocksStored(some := chain[random.randrange(3) :], tier)])
                held[target, tier] |= set(some)
            elif roll < 0.95:
                router.apply(target, [BlocksRemoved(gone := random.sample(chain, 2), tier)])
                held[target, tier] -= set(gone)
            else:
                if roll < 0.98:
                    router.apply(target, [AllBlocksCleared()])
                else:
                    router.drop(target)
                    router.add(target, 1, 0)
                held |= {(target, tier): set() for tier in TIERS}
            assert router.cached_blocks(target, tier) == len(held[target, tier])
            for quote in router.score_targets(TARGETS, prompt):
                device, host, disk = (
                    [
                        *(any(h in held[quote.target, t] for t in TIERS[:n]) for h in chain),
                        False,
                    ].index(False)
                    for n in (1, 2, 3)
                )
                work = 6 - device - 0.9 * (host - device) - 0.8 * (disk - host)
                assert (quote.cached_tokens, quote.cost) == (disk, pytest.approx(2 * work))


class TestPolicy:
    def test_a_burst_spreads_beyond_the_one_warm_target_and_leaves_no_load(self):
        router = router_with()
        warm(router, TARGETS[0], PROMPT)
        sent = [send(router, [*PROMPT, n]) for n in range(64)]
        counts = Counter(target for target, _ in sent)
        assert (len(counts), max(counts.values()) <= 1.3 * 16) == (4, True)
        for _, reservation in sent * 2:
            reservation.release()
        assert all(router.get_stats(target).load == TargetLoad() for target in TARGETS)
        assert [quote.reach["open"] for quote in router.score_targets(TARGETS, PROMPT)] == [0] * 4

    def test_a_small_burst_computes_its_new_prefix_once(self):
        router, prefix = router_with(), [7] * 4000
        assert len({send(router, [*prefix, *[n] * 50])[0] for n in range(4)}) == 1

    def test_a_long_queue_outweighs_a_cached_prefix(self):
        router = router_with()
        warm(router, TARGETS[0], PROMPT)
        _, reservation = send(router, [7] * 1000, TARGETS[:1])
        assert router.choose(TARGETS, PROMPT).target != TARGETS[0]
        reservation.prefilled()
        assert router.choose(TARGETS, PROMPT).target == TARGETS[0]

    def test_a_new_prompt_goes_where_it_pushes_nothing_out(self):
        router = router_with(blocks=10)
        for n, target in enumerate(TARGETS):
            send(router, [n] * 101, [target])[1].release()
            warm(router, target, [n] * 100 if n != 2 else [])
        assert router.choose(TARGETS, PROMPT).target == TARGETS[2]

    def test_a_popular_prefix_spreads_although_nothing_waits(self):
        router, picks, decoding = router_with(), Counter(), deque()
        for n in range(400):
            target, reservation = send(router, [*PROMPT, n])
            warm(router, target, PROMPT)
            reservation.prefilled()
            decoding.append(reservation)
            if len(decoding) > 8:
                decoding.popleft().release()
            picks[target] += 1
        assert max(picks.values()) <= 1.3 * 100

    def test_a_lone_user_stays_on_their_cache(self):
        warm(router := router_with(), TARGETS[0], PROMPT)
        for _ in range(100):
            target, reservation = send(router, PROMPT)
            reservation.release()
            assert target == TARGETS[0]

    @pytest.mark.parametrize("how", ["pinned", "shares_prefill"])
    def test_pins_and_further_answers_drive_no_conversation_from_its_cache(self, how):
        warm(router := router_with(), TARGETS[0], PROMPT)
        reservations = [
            router.reserve(router.choose(TARGETS[:1], PROMPT), **{how: True}) for _ in range(99)
        ]
        for reservation in reservations[1:]:
            reservation.release()
        assert router.choose(TARGETS, PROMPT).target == TARGETS[0]

    def test_frontends_that_cannot_see_each_others_burst_do_not_stampede(self):
        def picks(frontends_known):
            counts = Counter()
            for seed in range(8):
                router = router_with(seed=seed)
                warm(router, TARGETS[0], PROMPT)
                for target in TARGETS:
                    router.report_others(target, TargetLoad(), frontends_known)
                counts.update(send(router, [*PROMPT, *[n] * 20])[0] for n in range(4))
            return counts

        assert picks(0) == {TARGETS[0]: 32}
        assert (len(picks(7)), picks(7)[TARGETS[0]] <= 16) == (4, True)

    @pytest.mark.parametrize("policy", ["kv", "least-loaded"])
    def test_other_frontends_load_counts(self, policy):
        router = router_with(policy)
        for target in TARGETS[:3]:
            router.report_others(target, TargetLoad(1, 100, 100), 1)
        assert router.choose(TARGETS, PROMPT).target == TARGETS[3]

    @pytest.mark.parametrize("policy", ["kv", "round-robin", "least-loaded"])
    def test_idle_cold_targets_take_turns(self, policy):
        router, picks = router_with(policy), Counter()
        for _ in range(8):
            target, reservation = send(router, PROMPT)
            reservation.release()
            picks[target] += 1
        assert picks == dict.fromkeys(TARGETS, 2)


@pytest.mark.parametrize(("found", "warnings"), [(100, 0), (90, 0), (0, 1)])
def test_drift_is_reported_once_and_ends(found, warnings):
    warm(router := router_with(), TARGETS[0], PROMPT)
    quote, accuracy = router.choose(TARGETS, PROMPT), router.get_drift(TARGETS[0])
    assert sum(router.confirm(quote, found) for _ in range(96)) == warnings
    assert (accuracy.predicted_tokens, accuracy.actual_tokens) == (9600, 96 * found)
    for _ in range(32):
        router.confirm(quote, 100)
    assert not accuracy.drifting
