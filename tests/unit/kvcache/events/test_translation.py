"""Translating an engine's page hashes, small integers here, into the router's block hashes."""

from hypothesis import given
from hypothesis import strategies as st

from dyn_cli.core.blocks import AllBlocksCleared, BlocksStored, hash_blocks, root_hash
from dyn_cli.core.engine import RankLoad
from dyn_cli.kvcache.events.translation import HashTranslator, add_unplaced_counts

ROUTER_HASHES = hash_blocks([1, 2, 3, 4], 2, root_hash())


def test_blocks_stored_one_by_one_get_the_hashes_that_the_router_computes():
    translator = HashTranslator(2, min_block_size=2)
    assert translator.store([10], None, [1, 2]).hashes == ROUTER_HASHES[:1]
    assert translator.store([11], 10, [3, 4]).hashes == ROUTER_HASHES[1:]


def test_a_block_stored_twice_is_removed_by_its_second_removal():
    translator = HashTranslator(2, min_block_size=2)
    translator.store([10], None, [1, 2])
    translator.store([10], None, [1, 2])
    assert [translator.remove([10]).hashes for _ in range(3)] == [[], ROUTER_HASHES[:1], []]


def test_a_block_stored_three_times_is_removed_by_its_third_removal():
    translator = HashTranslator(2, min_block_size=2)
    for _ in range(3):
        translator.store([10], None, [1, 2])
    assert [translator.remove([10]).hashes for _ in range(3)] == [[], [], ROUTER_HASHES[:1]]


def test_a_page_copied_to_another_tier_is_known_until_the_cache_is_cleared():
    translator = HashTranslator(2, min_block_size=2)
    translator.store([10], None, [1, 2])
    assert translator.copy([10, 99], "host") == BlocksStored(ROUTER_HASHES[:1], "host")
    translator.remove([10])
    assert translator.block_of(10) == ROUTER_HASHES[0]
    assert translator.clear() == AllBlocksCleared()
    assert translator.block_of(10) is None


def test_a_salt_changes_every_hash():
    salted = HashTranslator(2, min_block_size=2).store([10, 11], None, [1, 2, 3, 4], "tenant")
    assert not set(salted.hashes) & set(ROUTER_HASHES)


def test_pages_with_an_unknown_parent_or_missing_tokens_are_left_out_and_counted():
    translator = HashTranslator(2, min_block_size=2)
    assert translator.store([11], 10, [3, 4]) is None
    assert translator.store([10], None, [1]) is None
    loads = add_unplaced_counts([RankLoad(running=1)], [translator])
    assert loads == [RankLoad(running=1, unplaced_pages=2)]


def test_an_adapter_and_a_salt_with_the_same_name_give_different_hashes():
    stores = [
        HashTranslator(2, min_block_size=2).store([10], None, [1, 2], *keys).hashes[0]
        for keys in [("a", None), (None, "a"), ("a", "a"), (None, None)]
    ]
    assert len(set(stores)) == 4


def test_pages_of_one_token_merge_into_blocks_that_are_removed_with_their_last_page():
    translator = HashTranslator(1, min_block_size=2)
    assert translator.store([10], None, [1]).hashes == []
    assert translator.store([11, 12, 13, 14], 10, [2, 3, 4, 5]).hashes == ROUTER_HASHES
    assert translator.store([21], 10, [9]).hashes == hash_blocks([1, 9], 2, root_hash())
    assert [translator.remove([page]).hashes for page in (14, 13, 12)] == [
        [],
        ROUTER_HASHES[1:],
        [],
    ]


def test_a_block_with_two_engine_hashes_is_removed_with_the_last():
    """EAGLE and MTP give a block two engine hashes if two prompts differ only after it."""
    translator = HashTranslator(2, min_block_size=2)
    translator.store([10], None, [1, 2])
    translator.store([20], None, [1, 2])
    assert [translator.remove([page]).hashes for page in (10, 20)] == [[], ROUTER_HASHES[:1]]


@given(st.sampled_from([1, 2, 3]), st.lists(st.integers(1, 9), min_size=1, max_size=6), st.data())
def test_a_branch_from_any_small_page_gets_the_routers_hashes(page_size, event_pages, data):
    translator, tokens, found = HashTranslator(page_size, min_block_size=6), [], []
    for count in event_pages:
        first, new = len(tokens) // page_size, [len(tokens) + n for n in range(count * page_size)]
        parent = first - 1 if first else None
        found += translator.store(list(range(first, first + count)), parent, new).hashes
        tokens += new
    assert found == hash_blocks(tokens, 6, root_hash())

    fork = data.draw(st.integers(1, sum(event_pages)))
    branch = translator.store(list(range(100, 112)), fork - 1, [7] * 12 * page_size)
    expected = hash_blocks(tokens[: fork * page_size] + [7] * 12 * page_size, 6, root_hash())
    assert branch.hashes == expected[fork * page_size // 6 :]
