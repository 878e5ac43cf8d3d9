"""Eviction in the host tier. Each byte of a prompt is one block, and its hash is its prefix."""

from hypothesis import given
from hypothesis import strategies as st

from dyn_cli.kvcache.offload.host_tier import HostTier


def save_prompt(tier, prompt):
    for end in range(1, len(prompt) + 1):
        block = tier.get(prompt[:end])
        if block:
            tier.touch(block)
            continue
        block = tier.allocate(prompt[:end], prompt[: end - 1] or None, "saving")
        if block is None:
            return
        block.state = "ready"
        tier.unpin(block)


def test_the_oldest_prompt_is_evicted_first_and_from_its_end():
    tier = HostTier(5)
    for prompt in (b"abc", b"xy", b"123"):
        save_prompt(tier, prompt)
    assert tier.take_evicted() == [b"abc", b"ab", b"a"]


def test_a_prefix_that_was_used_again_outlives_the_rest_of_its_prompt():
    tier = HostTier(4)
    for prompt in (b"ab", b"xy", b"a", b"12"):
        save_prompt(tier, prompt)
    assert tier.take_evicted() == [b"ab", b"xy"]


def test_a_prompt_does_not_evict_its_own_prefix():
    tier = HostTier(2)
    save_prompt(tier, b"abc")
    assert (bool(tier.get(b"ab")), tier.get(b"abc"), tier.take_evicted()) == (True, None, [])


def test_a_discarded_blocks_slot_is_reused_only_after_it_is_unpinned():
    tier = HostTier(1)
    block = tier.allocate(b"a", None, "reading")
    tier.discard(block)
    assert tier.allocate(b"b", None, "saving") is None
    tier.unpin(block)
    assert tier.allocate(b"b", None, "saving").slot == block.slot


@given(st.lists(st.tuples(st.text("ab", min_size=1, max_size=5), st.booleans()), max_size=30))
def test_eviction_never_takes_a_parent_or_a_pinned_block(steps):
    tier, seen, pinned = HostTier(6), set(), []
    for text, should_pin in steps:
        prompt = text.encode()
        save_prompt(tier, prompt)
        seen |= {prompt[:end] for end in range(1, len(prompt) + 1)}
        block = tier.get(prompt)
        if should_pin and block:
            tier.pin(block)
            pinned.append(block)
        elif pinned:
            tier.unpin(pinned.pop(0))
        held = {prefix: block for prefix in seen if (block := tier.get(prefix))}
        assert all(len(prefix) == 1 or prefix[:-1] in held for prefix in held)
        assert all(held.get(block.hash) is block for block in pinned)
        assert len({block.slot for block in held.values()}) == len(held) == min(6, len(seen))
        assert tier.num_pinned == len(set(pinned))
