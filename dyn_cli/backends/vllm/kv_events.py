"""Sets up vLLM's KV cache events, and decides what they can tell the router about a model.

vLLM keeps one KV cache group for each kind of layer (full attention, sliding window, Mamba), and
each group publishes its own events.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from vllm.config import KVEventsConfig
from vllm.distributed.kv_events import ZmqEventPublisher

from dyn_cli.backends.common.zmq_events import KvEventSubscriber
from dyn_cli.kvcache.events.checkpoints import CheckpointTracker
from dyn_cli.kvcache.events.translation import MIN_BLOCK_SIZE, HashTranslator

_FULL_ATTENTION_KINDS = ("full_attention", "mla_attention", "sink_full_attention")


@dataclass(frozen=True, slots=True)
class CacheGroups:
    """The roles that a model's KV cache groups play in a prefix cache hit."""

    full_attention: int | None
    """The index of the group that caches whole prefixes.

    If a model has no such group, its events list the cached blocks but not their position in the
    prompt, so the router cannot use them.
    """
    checkpoint_blocks: Mapping[int, int]
    """The number of blocks that each sliding-window or Mamba group needs to resume a prefix."""

    @classmethod
    def from_metadata(cls, groups: Sequence[Mapping[str, Any]]) -> Self:
        """Read the result of the engine core's `get_kv_cache_group_metadata`."""
        full = next((group for group in groups if group["kind"] in _FULL_ATTENTION_KINDS), None)
        if full is None:
            # A kind that dyn does not know is most likely a variant of full attention.
            full = next((group for group in groups if group["kind"] == "unknown"), None)
        if full is None:
            return cls(None, {})
        checkpoint_blocks = {}
        for group in groups:
            # Only blocks of the same size share their hashes with the full-attention group.
            if group["block_size"] != full["block_size"] or full["block_size"] < MIN_BLOCK_SIZE:
                continue
            if group["kind"] == "mamba":
                checkpoint_blocks[group["group_idx"]] = 1
            elif group["kind"] == "sliding_window":
                window_blocks = math.ceil((group["sliding_window"] - 1) / group["block_size"])
                checkpoint_blocks[group["group_idx"]] = max(window_blocks, 1)
        return cls(full["group_idx"], checkpoint_blocks)


def build_events_config(scratch_dir: Path) -> Any:
    """Return a `KVEventsConfig` that publishes on Unix sockets in the worker's own directory."""
    # Events contain prompts, so they must not go over TCP. vLLM derives the endpoints of further
    # data-parallel ranks only from TCP endpoints and from those with "inproc" in their name.
    return KVEventsConfig(
        enable_kv_cache_events=True,
        endpoint=f"ipc://{scratch_dir}/inproc-kv",
        replay_endpoint=f"ipc://{scratch_dir}/inproc-replay",
    )


def build_subscriber(
    events_config: Any, dp_rank: int, translator: HashTranslator, groups: CacheGroups
) -> KvEventSubscriber:
    """Return the subscriber for one data-parallel rank's events."""
    return KvEventSubscriber(
        ZmqEventPublisher.offset_endpoint_port(events_config.endpoint, dp_rank),
        ZmqEventPublisher.offset_endpoint_port(events_config.replay_endpoint, dp_rank),
        translator,
        groups.full_attention,
        CheckpointTracker(groups.checkpoint_blocks) if groups.checkpoint_blocks else None,
    )
