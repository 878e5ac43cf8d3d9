"""The checkpoint tracker and the router's index, compared with a naive search for a cache hit."""

from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from dyn_cli.core.blocks import BlocksRemoved, BlocksStored, hash_blocks, root_hash
from dyn_cli.kvcache.events.checkpoints import CheckpointTracker
from dyn_cli.kvcache.events.mirror import CacheMirror
from dyn_cli.router.prefix_index import PrefixIndex, get_depth

NEEDED_BLOCKS = {1: 3, 2: 1}  # a sliding window and a Mamba state
PROMPTS = [hash_blocks([0, 1, 2, 3, last, 5], 1, root_hash()) for last in (4, 9)]
# Whether blocks are stored or removed, in which group and prompt, from where, and how many.
CHANGES = st.tuples(
    st.sampled_from([True, True, False]),
    st.sampled_from(list(NEEDED_BLOCKS)),
    st.sampled_from(PROMPTS),
    st.integers(0, 5),
    st.integers(1, 4),
)


def find_longest_hit(prompt, held):
    def can_resume(end):
        return all(
            held[group, block]
            for group, needed in NEEDED_BLOCKS.items()
            for block in prompt[max(0, end - needed) : end]
        )

    return max(filter(can_resume, range(len(prompt) + 1)))


@given(st.lists(CHANGES, max_size=30))
def test_a_match_ends_at_the_last_block_where_every_group_can_resume(changes):
    tracker, held, mirror = CheckpointTracker(NEEDED_BLOCKS), Counter(), CacheMirror()
    index = PrefixIndex()
    index.needs_checkpoints = 0b101  # slot 1 has only full attention; slot 2 gets a snapshot
    for prompt in PROMPTS:
        tracker.record_parents(None, prompt)
        mirror.apply([BlocksStored(prompt)])
        for bit in (0b01, 0b10):
            index.apply(bit, BlocksStored(prompt))
    for is_store, group, prompt, start, count in changes:
        for block in prompt[start : start + count]:
            if is_store:
                tracker.store(group, block, block)
            else:
                tracker.remove(group, block)
            held[group, block] = max(0, held[group, block] + (1 if is_store else -1))
        gained, lost = tracker.take_changes()
        events = [BlocksStored([], checkpoints=gained), BlocksRemoved([], checkpoints=lost)]
        mirror.apply(events)
        for event in events:
            index.apply(0b01, event)
    for event in mirror.snapshot():
        index.apply(0b100, event)
    for prompt in PROMPTS:
        found, expected = index.overlap(prompt)["device"], find_longest_hit(prompt, held)
        assert [get_depth(slot, found) for slot in range(3)] == [expected, 6, expected]
