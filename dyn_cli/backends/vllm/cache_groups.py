"""Reads vLLM's KV cache groups, to decide what its cache events can tell the router."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from dyn_cli.kvcache.events.translation import MIN_BLOCK_SIZE

_FULL_ATTENTION = ("full_attention", "mla_attention", "sink_full_attention")


@dataclass(frozen=True, slots=True)
class CacheGroups:
    full_attention: int | None
    """The index of the group that keeps whole prefixes.

    Without one, events list only the blocks that are kept, and not where in the prompt they are.
    """
    checkpoint_blocks: Mapping[int, int]
    """For each sliding-window or Mamba group, the blocks that it needs to resume a prefix."""

    @classmethod
    def from_metadata(cls, groups: Sequence[Mapping[str, Any]]) -> Self:
        """Build it from the result of the engine core's `get_kv_cache_group_metadata`."""
        full = next((group for group in groups if group["kind"] in _FULL_ATTENTION), None)
        if full is None:
            # A kind that dyn does not know is most likely a variant of full attention.
            full = next((group for group in groups if group["kind"] == "unknown"), None)
        if full is None:
            return cls(None, {})
        needed = {}
        for group in groups:
            # Only blocks of the same size share their hashes with the full-attention group.
            if group["block_size"] != full["block_size"] or full["block_size"] < MIN_BLOCK_SIZE:
                continue
            if group["kind"] == "mamba":
                needed[group["group_idx"]] = 1
            elif group["kind"] == "sliding_window":
                blocks = -(-(group["sliding_window"] - 1) // group["block_size"])
                needed[group["group_idx"]] = max(blocks, 1)
        return cls(full["group_idx"], needed)
