"""Follows one rank's KV cache events, which vLLM and SGLang publish alike over ZeroMQ."""

import asyncio
import logging
from collections.abc import Callable, Iterator
from typing import Any

import msgspec
import zmq
import zmq.asyncio

from dyn_cli.core.blocks import BlocksRemoved, BlocksStored, CacheEvent, CacheTier
from dyn_cli.kvcache.events.checkpoints import CheckpointTracker
from dyn_cli.kvcache.events.translation import EngineHash, HashTranslator

log = logging.getLogger(__name__)

_REPLAY_TIMEOUT_S = 5
_TIERS: dict[str | None, CacheTier] = {
    **dict.fromkeys((None, "GPU"), "device"),
    **dict.fromkeys(("CPU", "CPU_PINNED"), "host"),
    **dict.fromkeys(("DISK", "STORAGE"), "disk"),
}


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

    @property
    def plain_token_ids(self) -> list[int]:
        return [key if isinstance(key, int) else key[0] for key in self.token_ids]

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


class KvEventSubscriber:
    def __init__(
        self,
        endpoint: str,
        replay_endpoint: str,
        translator: HashTranslator,
        group: int | None = None,
        checkpoints: CheckpointTracker | None = None,
    ) -> None:
        """`group` is the KV cache group that keeps whole prefixes, where events name a group."""
        self._endpoint = endpoint
        self._replay_endpoint = replay_endpoint
        self._translator = translator
        self._next_sequence = 0
        self._group = group
        self._checkpoints = checkpoints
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
            yield self._clear()
        self._next_sequence = sequence + 1
        of_other_groups: list[_Event] = []
        for event in _decode_batch(payload).events:
            tier = _TIERS.get(event.medium)
            if event.type == "AllBlocksCleared":
                of_other_groups.clear()
                yield self._clear()
            elif tier and (event.group_idx is None or event.group_idx == self._group):
                yield from self._translate(event, tier)
            elif tier == "device":
                of_other_groups.append(event)
        # Last, because only the full-attention events tell where in a prompt a block is.
        yield from self._track_checkpoints(of_other_groups)

    def _clear(self) -> CacheEvent:
        if self._checkpoints:
            self._checkpoints.clear()
        return self._translator.clear()

    def _translate(self, event: _Event, tier: CacheTier) -> Iterator[CacheEvent]:
        hashes, parent = event.block_hashes, event.parent_block_hash
        checkpoints = self._checkpoints if tier == "device" else None
        if event.type == "BlockRemoved":
            removed = self._translator.remove(hashes, tier)
            if checkpoints:
                checkpoints.forget_chain(removed.hashes)
            yield removed
        elif tier != "device" and (copied := self._translator.copy(hashes, tier)).hashes:
            yield copied
        elif stored := self._translator.store(
            hashes, parent, event.plain_token_ids, event.salt, event.lora_name, tier
        ):
            if checkpoints:
                before = None if parent is None else self._translator.block_of(parent)
                checkpoints.learn_chain(before, stored.hashes)
            yield stored
        elif not self._warned:
            self._warned = True
            log.warning("Some cached blocks cannot be placed, so the router will not see them.")

    def _track_checkpoints(self, events: list[_Event]) -> Iterator[CacheEvent]:
        checkpoints = self._checkpoints
        if checkpoints is None:
            return
        for event in events:
            if event.group_idx is None or not checkpoints.follows(event.group_idx):
                continue
            for theirs in event.block_hashes:
                if event.type == "BlockRemoved":
                    checkpoints.remove(event.group_idx, theirs)
                elif ours := self._translator.block_of(theirs):
                    checkpoints.store(event.group_idx, theirs, ours)
        gained, lost = checkpoints.take_changes()
        if gained:
            yield BlocksStored([], checkpoints=gained)
        if lost:
            yield BlocksRemoved([], checkpoints=lost)
