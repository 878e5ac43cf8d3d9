"""Subscribes to the KV cache events that vLLM and SGLang publish over ZeroMQ, in one format."""

import asyncio
import logging
from collections.abc import Callable, Iterator
from typing import Any

import msgspec
import zmq
import zmq.asyncio

from dyn_cli.backends.common.event_media import read_sglang_tokens, read_vllm_media
from dyn_cli.core.blocks import BlocksRemoved, BlocksStored, CacheEvent, CacheTier
from dyn_cli.core.media import MediaSpan
from dyn_cli.kvcache.events.checkpoints import CheckpointTracker
from dyn_cli.kvcache.events.translation import EngineHash, HashTranslator

log = logging.getLogger(__name__)

_REPLAY_TIMEOUT_S = 5
_TIER_BY_MEDIUM: dict[str | None, CacheTier] = {
    **dict.fromkeys((None, "GPU"), "device"),
    **dict.fromkeys(("CPU", "CPU_PINNED"), "host"),
    **dict.fromkeys(("DISK", "STORAGE"), "disk"),
}


class _EngineEvent(msgspec.Struct):
    """The fields that dyn reads from `BlockStored`, `BlockRemoved` and `AllBlocksCleared`."""

    type: str
    block_hashes: list[EngineHash] = []
    parent_block_hash: EngineHash | None = None
    token_ids: list[int | tuple[int, int]] = []
    cache_salt: str | None = None
    lora_name: str | None = None
    extra_keys: list[list[Any] | None] | None = None
    medium: str | None = None
    group_idx: int | None = None
    mm_routing_spans: list[list[tuple[int, int, str]]] | None = None

    def read_tokens(self) -> tuple[list[int], list[MediaSpan]]:
        """Return the stored tokens, and the media among them."""
        token_ids, media = read_sglang_tokens(self.token_ids, self.mm_routing_spans)
        if self.extra_keys:
            media = read_vllm_media(self.extra_keys, len(token_ids))
        return token_ids, media

    @property
    def salt(self) -> str | None:
        """The request's cache salt.

        SGLang has a field for it. vLLM lists it in the first block's extra keys, after the name of
        the LoRA adapter if there is one.
        """
        keys = (self.extra_keys[0] if self.extra_keys else None) or []
        others = keys[1:] if self.lora_name else keys
        return self.cache_salt or next((key for key in others if isinstance(key, str)), None)


class _EngineEventBatch(msgspec.Struct, array_like=True):
    """The payload of one ZeroMQ message."""

    timestamp: float
    events: list[_EngineEvent]


_decode_batch = msgspec.msgpack.Decoder(_EngineEventBatch).decode


class KvEventSubscriber:
    """Receives one rank's KV cache events, and translates them to dyn's block hashes.

    The engine numbers its batches of events. After a gap, the subscriber asks the engine to replay
    the missing batches. If they are gone, it reports the rank's cache as cleared, because it can no
    longer tell which blocks the rank still holds.
    """

    def __init__(
        self,
        endpoint: str,
        replay_endpoint: str,
        translator: HashTranslator,
        group: int | None = None,
        checkpoints: CheckpointTracker | None = None,
    ) -> None:
        """`group` and `checkpoints` are for engines whose events name a KV cache group.

        `group` is the index of the full-attention group, which keeps whole prefixes. `checkpoints`
        tracks the sliding-window and Mamba groups of a hybrid model.
        """
        self._endpoint = endpoint
        self._replay_endpoint = replay_endpoint
        self._translator = translator
        self._next_batch_number = 0
        self._group = group
        self._checkpoints = checkpoints
        self._warned_of_unknown_blocks = False

    async def run(self, publish: Callable[[list[CacheEvent]], None]) -> None:
        """Pass each batch's translated events to `publish`, until cancelled."""
        with zmq.asyncio.Context() as context, context.socket(zmq.SUB) as socket:
            socket.linger = 0
            socket.subscribe(b"")
            socket.connect(self._endpoint)
            while True:
                _topic, number_bytes, payload = await socket.recv_multipart()
                number = int.from_bytes(number_bytes)
                if number > self._next_batch_number:
                    for missed in await self._request_replay(context):
                        publish(list(self._translate_batch(*missed)))
                publish(list(self._translate_batch(number, payload)))

    async def _request_replay(self, context: zmq.asyncio.Context) -> list[tuple[int, bytes]]:
        """Fetch the numbered batches that the engine still has, from the first missed one on."""
        batches = []
        with context.socket(zmq.DEALER) as socket:
            socket.linger = 0
            socket.connect(self._replay_endpoint)
            try:
                async with asyncio.timeout(_REPLAY_TIMEOUT_S):
                    await socket.send_multipart([b"", self._next_batch_number.to_bytes(8)])
                    while (frames := await socket.recv_multipart())[-1]:  # empty at the end
                        batches.append((int.from_bytes(frames[-2]), frames[-1]))
            except TimeoutError:
                log.warning(
                    "The engine did not respond to a request to replay missed KV cache events."
                )
        return batches

    def _translate_batch(self, number: int, payload: bytes) -> Iterator[CacheEvent]:
        if number < self._next_batch_number:  # a replay has already delivered this batch
            return
        if number > self._next_batch_number:
            log.warning(
                "KV cache events were lost, so the router now treats this rank's cache as empty."
            )
            yield self._clear()
        self._next_batch_number = number + 1
        other_group_events: list[_EngineEvent] = []
        for event in _decode_batch(payload).events:
            tier = _TIER_BY_MEDIUM.get(event.medium)
            if event.type == "AllBlocksCleared":
                other_group_events.clear()
                yield self._clear()
            elif tier and (event.group_idx is None or event.group_idx == self._group):
                yield from self._translate_event(event, tier)
            elif tier == "device":
                other_group_events.append(event)
        # These come last, because only the full-attention events give a block's place in a prompt.
        yield from self._track_checkpoints(other_group_events)

    def _clear(self) -> CacheEvent:
        if self._checkpoints:
            self._checkpoints.clear()
        return self._translator.clear()

    def _translate_event(self, event: _EngineEvent, tier: CacheTier) -> Iterator[CacheEvent]:
        """Translate a `BlockStored` or `BlockRemoved` event of the full-attention group."""
        hashes, parent = event.block_hashes, event.parent_block_hash
        checkpoints = self._checkpoints if tier == "device" else None
        if event.type == "BlockRemoved":
            removed = self._translator.remove(hashes, tier)
            if checkpoints:
                checkpoints.forget_parents(removed.hashes)
            yield removed
            return
        if tier != "device":
            # An event for a block that the engine offloaded need not repeat the block's tokens.
            copied = self._translator.copy(hashes, tier)
            if copied.hashes:
                yield copied
                return
        token_ids, media = event.read_tokens()
        stored = self._translator.store(
            hashes, parent, token_ids, event.salt, event.lora_name, tier, media
        )
        if stored:
            if checkpoints:
                parent_hash = None if parent is None else self._translator.block_of(parent)
                checkpoints.record_parents(parent_hash, stored.hashes)
            yield stored
        elif not self._warned_of_unknown_blocks:
            self._warned_of_unknown_blocks = True
            log.warning(
                "Some blocks in the engine's KV cache events cannot be placed in the router's "
                "index, because their parent block is unknown or their size is unexpected."
            )

    def _track_checkpoints(self, events: list[_EngineEvent]) -> Iterator[CacheEvent]:
        """Apply the events of a hybrid model's other groups, and yield the changed checkpoints."""
        checkpoints = self._checkpoints
        if checkpoints is None:
            return
        for event in events:
            if event.group_idx is None or not checkpoints.tracks_group(event.group_idx):
                continue
            for engine_hash in event.block_hashes:
                if event.type == "BlockRemoved":
                    checkpoints.remove(event.group_idx, engine_hash)
                    continue
                block_hash = self._translator.block_of(engine_hash)
                if block_hash:
                    checkpoints.store(event.group_idx, engine_hash, block_hash)
        gained, lost = checkpoints.take_changes()
        if gained:
            yield BlocksStored([], checkpoints=gained)
        if lost:
            yield BlocksRemoved([], checkpoints=lost)
