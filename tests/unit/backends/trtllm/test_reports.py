"""Sequences of KV cache events that a healthy engine does not produce on demand."""

from dyn_cli.backends.trtllm.reports import CacheEventConverter
from dyn_cli.core.blocks import (
    AllBlocksCleared,
    BlocksRemoved,
    BlocksStored,
    hash_blocks,
    root_hash,
)

PAGE = list(range(16))
STORED = BlocksStored(hash_blocks(PAGE, 16, root_hash()))


def stored(event_id, block_hash, *, parent=None, window=100, **more):
    block = {"block_hash": block_hash, "tokens": [{"token_id": n} for n in PAGE]}
    data = {"type": "stored", "parent_hash": parent, "blocks": [block]}
    return {"event_id": event_id, "window_size": window, "data": data, **more}


def test_a_gap_clears_only_its_rank_and_blocks_with_lost_parents_are_dropped(caplog):
    by_rank = CacheEventConverter(2, 16).convert(
        [
            stored(0, "a"),
            stored(0, "a", attention_dp_rank=1),
            stored(2, "b", parent="a", attention_dp_rank=1),
            stored(3, "c", attention_dp_rank=1),
        ]
    )
    assert by_rank == {0: [STORED], 1: [STORED, AllBlocksCleared(), STORED]}
    assert "event_buffer_max_size" in caplog.text


def test_the_widest_window_takes_over_even_if_its_creation_was_missed():
    history = [stored(5, "a", window=8), stored(6, "a"), stored(7, "b", parent="a", window=8)]
    assert CacheEventConverter(1, 16).convert(history) == {0: [STORED, AllBlocksCleared(), STORED]}


def test_a_block_moves_to_host_memory_and_is_removed_from_there():
    moved = {"type": "updated", "block_hash": "a", "cache_level": {"old_value": 0, "new_value": 1}}
    later = [moved, {"type": "removed", "block_hashes": ["a"]}]
    history = [
        stored(0, "a"),
        *(stored(n, "a") | {"data": data} for n, data in enumerate(later, 1)),
    ]
    hashes = STORED.hashes
    assert CacheEventConverter(1, 16).convert(history) == {
        0: [
            STORED,
            BlocksStored(hashes, "host"),
            BlocksRemoved(hashes),
            BlocksRemoved(hashes, "host"),
        ]
    }
