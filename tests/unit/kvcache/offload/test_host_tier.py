from hypothesis import given
from hypothesis import strategies as st

from dyn_cli.kvcache.offload.host_tier import HostTier


def store(tier, chain):
    """A block's hash is its prefix here."""
    for end in range(1, len(chain) + 1):
        if block := tier.get(chain[:end]):
            tier.touch(block)
        elif block := tier.reserve(chain[:end], chain[: end - 1] or None, "saving"):
            block.state = "ready"
            tier.unpin(block)
        else:
            return


def test_the_oldest_chain_goes_first_and_from_its_tail():
    tier = HostTier(5)
    for chain in (b"abc", b"xy", b"123"):
        store(tier, chain)
    assert tier.take_evicted() == [b"abc", b"ab", b"a"]


def test_a_head_that_was_used_since_outlives_its_tail():
    tier = HostTier(4)
    for chain in (b"ab", b"xy", b"a", b"12"):
        store(tier, chain)
    assert tier.take_evicted() == [b"ab", b"xy"]


def test_a_chain_does_not_evict_its_own_prefix():
    tier = HostTier(2)
    store(tier, b"abc")
    assert (bool(tier.get(b"ab")), tier.get(b"abc"), tier.take_evicted()) == (True, None, [])


def test_a_lost_blocks_slot_is_reused_only_after_its_last_pin():
    tier = HostTier(1)
    tier.discard(block := tier.reserve(b"a", None, "reading"))
    assert tier.reserve(b"b", None, "saving") is None
    tier.unpin(block)
    assert tier.reserve(b"b", None, "saving").slot == block.slot


@given(st.lists(st.tuples(st.text("ab", min_size=1, max_size=5), st.booleans()), max_size=30))
def test_prefixes_stay_whole_and_pinned_blocks_stay(steps):
    tier, seen, pinned = HostTier(6), set(), []
    for text, pins in steps:
        store(tier, chain := text.encode())
        seen |= {chain[:end] for end in range(1, len(chain) + 1)}
        if pins and (block := tier.get(chain)):
            tier.pin(block)
            pinned.append(block)
        elif pinned:
            tier.unpin(pinned.pop(0))
        held = {name: block for name in seen if (block := tier.get(name))}
        assert all(len(name) == 1 or name[:-1] in held for name in held)
        assert all(held.get(block.hash) is block for block in pinned)
        assert len({block.slot for block in held.values()}) == len(held) == min(6, len(seen))
        assert tier.pinned == len(set(pinned))
