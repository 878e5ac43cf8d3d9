"""Follows the KV cache events that TensorRT-LLM queues for all of its ranks together."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import takewhile
from typing import Any

from dyn_cli.core.blocks import TIERS, CacheEvent
from dyn_cli.kvcache.events.translation import HashTranslator

log = logging.getLogger(__name__)


class CacheEvents:
    def __init__(self, ranks: int, page_size: int) -> None:
        self._ranks = [_Rank(page_size) for _ in range(ranks)]
        self.translators = [rank.translator for rank in self._ranks]
        self.block_size = self.translators[0].block_size

    def translate(self, events: Iterable[Mapping[str, Any]]) -> dict[int, list[CacheEvent]]:
        """By rank, for those with news."""
        news: defaultdict[int, list[CacheEvent]] = defaultdict(list)
        for event in events:
            dp_rank = event.get("attention_dp_rank") or 0
            for ours in self._ranks[dp_rank].accept(event):
                news[dp_rank].append(ours)
        return news


class _Rank:
    def __init__(self, page_size: int) -> None:
        self.translator = HashTranslator(page_size)
        self._page_size = page_size
        self._next_id: int | None = None
        self._window: int | None = None
        self._warned = False

    def accept(self, event: Mapping[str, Any]) -> Iterator[CacheEvent]:
        if self._next_id not in (None, event["event_id"]):
            log.warning(
                "Cache events were lost, so the router starts over for this rank. Raise "
                "kv_cache_config.event_buffer_max_size."
            )
            yield self.translator.clear()
        self._next_id = event["event_id"] + 1

        # Layers with different windows report separately. The widest keeps whole prefixes.
        window, data = event.get("window_size") or 0, event["data"]
        if self._window is None or window > self._window:
            if self._window is not None:
                yield self.translator.clear()
            self._window = window
        if window < self._window:
            return
        if data["type"] == "stored":
            yield from self._store(data)
        elif data["type"] == "removed":
            removals = (self.translator.remove(data["block_hashes"], tier) for tier in TIERS)
            yield from (removed for removed in removals if removed.hashes)
        elif data["type"] == "updated" and (level := data.get("cache_level")):
            old, new = TIERS[level["old_value"]], TIERS[level["new_value"]]
            if old != new:
                yield self.translator.copy([data["block_hash"]], new)
                yield self.translator.remove([data["block_hash"]], old)

    def _store(self, data: Mapping[str, Any]) -> Iterator[CacheEvent]:
        """A sequence's partial last block is left out, so its removal later finds nothing."""
        whole = list(takewhile(lambda b: len(b["tokens"]) >= self._page_size, data["blocks"]))
        if not whole:
            return
        if stored := self.translator.store(
            [block["block_hash"] for block in whole],
            data["parent_hash"],
            [token["token_id"] for block in whole for token in block["tokens"]],
            whole[0].get("cache_salt", data.get("cache_salt")),
            tier=TIERS[whole[0].get("cache_level") or 0],
        ):
            yield stored
        elif not self._warned:
            self._warned = True
            log.warning("Some cached blocks cannot be placed, so the router will not see them.")
