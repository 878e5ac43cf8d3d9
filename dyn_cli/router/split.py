"""Decides whether a decode worker computes a prompt itself, or a prefill worker does."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from dyn_cli.core.blocks import CacheIdentity
from dyn_cli.core.routing import RouteTarget
from dyn_cli.router.router import KvRouter, RouteCandidate

# A prefill on the decode worker pauses each of its streams for as long as it takes. To spare them
# that, a prompt waits that long for each of them, up to this many, and once more for itself.
_MAX_STREAMS_COUNTED = 3

SplitReason = Literal["required", "long", "short", "busy", "absent", "oversized", "unsupported"]


class SplitDecision(NamedTuple):
    """Where a prompt is computed, and why."""

    prefill: RouteCandidate | None
    """The prefill worker's rank, or None if the decode worker computes the prompt."""
    reason: SplitReason


def decide_split(
    router: KvRouter,
    decode: RouteCandidate,
    prefill_targets: Sequence[RouteTarget],
    token_ids: Sequence[int],
    identity: CacheIdentity,
    min_tokens: int | None,
) -> SplitDecision:
    """Decide for the decode rank that the router chose. A `min_tokens` of None forces a split."""
    if min_tokens is not None and decode.missing_tokens < min_tokens:
        return SplitDecision(None, "short")
    if not prefill_targets:
        return SplitDecision(None, "absent")
    prefill = router.choose(prefill_targets, token_ids, identity)
    if min_tokens is None:
        return SplitDecision(prefill, "required")
    here, there = (router.get_stats(each.target).total_load for each in (decode, prefill))
    own_tokens = decode.missing_tokens
    extra_tokens = there.prefill_tokens + prefill.prefill_tokens - here.prefill_tokens - own_tokens
    if extra_tokens > own_tokens * (1 + min(here.requests, _MAX_STREAMS_COUNTED)):
        return SplitDecision(None, "busy")
    return SplitDecision(prefill, "long")
