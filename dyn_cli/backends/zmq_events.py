"""Follows one rank's KV cache events, which vLLM and SGLang publish alike over ZeroMQ."""

import asyncio
import logging
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import msgspec
import zmq
import zmq.asyncio

from dyn_cli.core.blocks import CacheEvent, Tier
from dyn_cli.kvcache.translation import EngineHash, HashTranslator

log = logging.getLogger(__name__)

_REPLAY_TIMEOUT_S = 5
_TIERS: dict[str | None, Tier] = {
    **dict.fromkeys((None, "GPU"), "device"),
    **dict.fromkeys(("CPU", "CPU_PINNED"), "host"),
    **dict.fromkeys(("DISK", "STORAGE"), "disk"),
}
_FULL_ATTENTION = ("full_attention", "mla_attention", "sink_full_attention")


class _Group(NamedTuple):
    number: int | None
    is_full_attention: bool


class _Event(msgspec.Struct):
    """The fields that matter of `BlockStored`, `BlockRemoved` and `AllBlocksCleared`."""

    type: str
    block_hashes: list[EngineHash] = []
    parent_block_hash: EngineHash | None = None
    token_ids: list[int | tuple[int, int]] = []
    """With EAGLE, SGLang keys its cache by each token and the next."""
    cache_salt: str | None = None
    lora_name: str | None = None
    extra_keys: list[list[Any] | None] | None = None
    medium: str | None = None
    group_idx: int | None = None
    kv_cache_spec_kind: str | None = None

    @property
    def salt(self) -> str | None:
        """vLLM lists it among the first block's keys, after any adapter's name."""
        keys = (self.extra_keys[0] if self.extra_keys else None) or []
        others = keys[1:] if self.lora_name else keys
        return self.cache_salt or next((key for key in others if isinstance(key, str)), None)


class _Batch(msgspec.Struct, array_like=True):
    timestamp: float
    events: list[_Event]


_decode_batch = msgspec.msgpack.Decoder(_Batch).decode


class EventFollower:
    def __init__(self, endpoint: str, replay_endpoint: str, translator: HashTranslator) -> None:
        self._endpoint = endpoint
        self._replay_endpoint = replay_endpoint
        self._translator = translator
        self._next_sequence = 0
        self._group: _Group | None = None
        self._warned = False

    async def run(self, publish: Callable[[list[CacheEvent]], None]) -> None:
        with zmq.asyncio.Context() as context, context.socket(zmq.SUB) as socket:
            socket.linger = 0
            socket.subscribe(b"")
            socket.connect(self._endpoint)
            while True:
                _, number, payload = await socket.recv_multipart()
                sequence = int.from_bytes(number)
                if sequence > self._next_sequence:
                    for missed in await self._replay(context):
                        publish(list(self._accept(*missed)))
                publish(list(self._accept(sequence, payload)))

    async def _replay(self, context: zmq.asyncio.Context) -> list[tuple[int, bytes]]:
        """The batches from the first missed one on, as far as the engine still has them."""
        batches = []
        with context.socket(zmq.DEALER) as socket:
            socket.linger = 0
            socket.connect(self._replay_endpoint)
            try:
                async with asyncio.timeout(_REPLAY_TIMEOUT_S):
                    await socket.send_multipart([b"", self._next_sequence.to_bytes(8)])
                    while (frames := await socket.recv_multipart())[-1]:
                        batches.append((int.from_bytes(frames[-2]), frames[-1]))
            except TimeoutError:
                log.warning("The engine did not answer a request to replay its cache events.")
        return batches

    def _accept(self, sequence: int, payload: bytes) -> Iterator[CacheEvent]:
        if sequence < self._next_sequence:
            return
        if sequence > self._next_sequence:
            log.warning("Cache events were lost, so the router starts over for this rank.")
            yield self._translator.clear()
        self._next_sequence = sequence + 1
        for event in _decode_batch(payload).events:
            if event.type == "AllBlocksCleared":
                yield self._translator.clear()
            elif tier := _TIERS.get(event.medium):
                if tier == "device":
                    yield from self._choose_group(event)
                if self._group and event.group_idx in (None, self._group.number):
                    yield from self._translate(event, tier)

    def _choose_group(self, event: _Event) -> Iterator[CacheEvent]:
        """Hybrid models report each group of layers. Full attention keeps whole prefixes."""
        group = _Group(event.group_idx, event.kv_cache_spec_kind in _FULL_ATTENTION)
        if self._group is None:
            self._group = group
        elif group.is_full_attention and not self._group.is_full_attention:
            self._group = group
            yield self._translator.clear()

    def _translate(self, event: _Event, tier: Tier) -> Iterator[CacheEvent]:
        hashes = event.block_hashes
        token_ids = [key if isinstance(key, int) else key[0] for key in event.token_ids]
        if event.type == "BlockRemoved":
            yield self._translator.remove(hashes, tier)
        elif tier != "device" and (copied := self._translator.copy(hashes, tier)).hashes:
            yield copied
        elif stored := self._translator.store(
            hashes, event.parent_block_hash, token_ids, event.salt, event.lora_name, tier
        ):
            yield stored
        elif not self._warned:
            self._warned = True
            log.warning("Some cached blocks cannot be placed, so the router will not see them.")
