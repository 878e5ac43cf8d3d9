from hypothesis import given
from hypothesis import strategies as st

from dyn_cli.core.blocks import hash_blocks, root_hash
from dyn_cli.core.engine import RankLoad
from dyn_cli.kvcache.events.translation import HashTranslator, add_unplaced_counts

OURS = hash_blocks([1, 2, 3, 4], 2, root_hash())


def test_blocks_stored_one_by_one_get_the_hashes_that_the_router_computes():
    translator = HashTranslator(2, min_block_size=2)
    assert translator.store([10], None, [1, 2]).hashes == OURS[:1]
    assert translator.store([11], 10, [3, 4]).hashes == OURS[1:]


def test_a_block_stored_twice_goes_with_its_second_removal():
    translator = HashTranslator(2, min_block_size=2)
    translator.store([10], None, [1, 2])
    translator.store([10], None, [1, 2])
    assert [translator.remove([10]).hashes for _ in range(3)] == [[], OURS[:1], []]


def test_a_salt_changes_every_hash():
    salted = HashTranslator(2, min_block_size=2).store([10, 11], None, [1, 2, 3, 4], "tenant")
    assert not set(salted.hashes) & set(OURS)


def test_orphans_and_partial_blocks_are_left_out_and_counted():
    translator = HashTranslator(2, min_block_size=2)
    assert translator.store([11], 10, [3, 4]) is None
    assert translator.store([10], None, [1]) is None
    assert add_unplaced_counts([RankLoad(running=1)], [translator]) == [
        RankLoad(1, unplaced_pages=2)
    ]


def test_an_adapter_is_no_salt():
    stores = [
        HashTranslator(2, min_block_size=2).store([10], None, [1, 2], *keys).hashes[0]
        for keys in [("a", None), (None, "a"), ("a", "a"), (None, None)]
    ]
    assert len(set(stores)) == 4


def test_pages_of_one_token_merge_into_blocks_that_go_with_their_last_page():
    translator = HashTranslator(1, min_block_size=2)
    assert translator.store([10], None, [1]).hashes == []
    assert translator.store([11, 12, 13, 14], 10, [2, 3, 4, 5]).hashes == OURS
    assert translator.store([21], 10, [9]).hashes == hash_blocks([1, 9], 2, root_hash())
    assert [translator.remove([page]).hashes for page in (14, 13, 12)] == [[], OURS[1:], []]


def test_a_block_that_two_lookahead_hashes_share_goes_with_the_last():
    """With EAGLE or MTP, prompts that differ only after a block give it two engine hashes."""
    translator = HashTranslator(2, min_block_size=2)
    translator.store([10], None, [1, 2])
    translator.store([20], None, [1, 2])
    assert [translator.remove([page]).hashes for page in (10, 20)] == [[], OURS[:1]]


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
