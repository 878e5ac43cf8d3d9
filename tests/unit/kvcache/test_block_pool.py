"""Allocation and prefix caching in the block pool, with blocks of one token."""

from dyn_cli.core.blocks import BlocksRemoved, BlocksStored, hash_blocks, root_hash
from dyn_cli.kvcache.block_pool import BlockPool


def cache_prompt(pool, tokens):
    hashes = hash_blocks(tokens, 1, root_hash())
    blocks = pool.acquire(len(tokens))
    for block, block_hash in zip(blocks, hashes, strict=True):
        pool.cache_block(block, block_hash)
    pool.release(blocks)
    return hashes


def test_the_oldest_prompt_is_evicted_first_and_from_its_end():
    pool = BlockPool(4)
    old, new = cache_prompt(pool, [1, 2]), cache_prompt(pool, [3, 4])
    assert pool.acquire(1)
    assert (len(pool.match(old)), len(pool.match(new))) == (1, 2)
    assert pool.take_events() == [BlocksStored(old + new), BlocksRemoved(old[1:])]


def test_a_hit_is_not_evicted_to_make_room_for_its_own_sequence():
    pool = BlockPool(3)
    hit = pool.match(cache_prompt(pool, [1, 2]))
    assert pool.acquire(2, hit) is None
    assert pool.num_free_blocks == 3
    assert pool.acquire(1, hit)[:2] == hit


def test_a_shared_block_is_not_evicted_until_its_last_reference_is_released():
    pool = BlockPool(1)
    hit = pool.match(cache_prompt(pool, [1]))
    first, second = pool.acquire(0, hit), pool.acquire(0, hit)
    pool.release(first)
    assert pool.acquire(1) is None
    pool.release(second)
    assert pool.acquire(1) == hit
