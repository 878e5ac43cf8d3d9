"""The router's choice of pulls and splits, with blocks of 100 tokens."""

from random import Random

import pytest

from dyn_cli.core.blocks import BlocksStored, CacheIdentity, hash_blocks, root_hash
from dyn_cli.core.routing import RouteTarget
from dyn_cli.router.policy import POLICIES
from dyn_cli.router.router import KvRouter
from dyn_cli.router.split import decide_split

HOLDER, PEER, STRANGER, PREFILL = (RouteTarget(name, 0) for name in "abcd")
PROMPT = list(range(1001))


@pytest.fixture
def router():
    router = KvRouter(POLICIES["kv"], Random(0))
    for target, space in ((HOLDER, "same"), (PEER, "same"), (STRANGER, "other")):
        router.add(target, 100, 1000, peer_space=space)
    router.add(PREFILL, 100, 1000, prefills_only=True)
    return router


def store(router, target, num_tokens, tier):
    router.apply(target, [BlocksStored(hash_blocks(PROMPT[:num_tokens], 100, root_hash()), tier)])


def list_pulls(router):
    candidates = router.score_targets([PEER, STRANGER], PROMPT)
    return [(candidate.peer, candidate.cached_tokens) for candidate in candidates]


def test_only_a_peers_host_tier_can_be_pulled_from(router):
    store(router, HOLDER, 1000, "device")
    assert list_pulls(router) == [(None, 0), (None, 0)]
    store(router, HOLDER, 800, "host")
    assert list_pulls(router) == [(HOLDER, 800), (None, 0)]
    assert router.choose([STRANGER, PEER], PROMPT).target == PEER
    router.drop(HOLDER)
    assert list_pulls(router) == [(None, 0), (None, 0)]


def test_a_few_tokens_are_not_worth_a_pull(router):
    store(router, HOLDER, 800, "host")
    store(router, PEER, 600, "device")
    assert list_pulls(router)[0] == (None, 600)


@pytest.mark.parametrize(("pull_rate", "peer"), [(2000, HOLDER), (1000, None), (0, HOLDER)])
def test_a_prefix_is_pulled_unless_that_is_known_to_be_slower(router, pull_rate, peer):
    store(router, HOLDER, 800, "host")
    router.update_rates(PEER, 1000, pull_rate)
    assert list_pulls(router)[0][0] == peer


def decide(router, prefill_targets=(PREFILL,), min_tokens=500):
    decode = router.choose([PEER], PROMPT)
    return decide_split(router, decode, prefill_targets, PROMPT, CacheIdentity(), min_tokens).reason


def test_a_prompt_is_split_by_what_its_decode_worker_lacks(router):
    store(router, PEER, 500, "device")
    assert (decide(router), decide(router, ())) == ("long", "absent")
    store(router, PEER, 600, "device")
    assert (decide(router), decide(router, min_tokens=None)) == ("short", "required")


def test_a_prompt_waits_longer_for_a_prefill_worker_if_it_would_pause_streams(router):
    router.reserve(router.choose([PREFILL], [7] * 1500))
    assert decide(router) == "busy"
    router.reserve(router.choose([PEER], [8] * 10)).finish_prefill()
    assert decide(router) == "long"
