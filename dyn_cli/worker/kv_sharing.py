"""The worker's commands to its ranks' host tiers: pulling from peers, and holding for them."""

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, suppress
from typing import Any

from msgspec.structs import replace

from dyn_cli.core.engine import EngineInfo
from dyn_cli.core.errors import EngineDied, ErrorInfo, HandoffFailed, LinkError
from dyn_cli.core.kv_offload import OffloadConfig
from dyn_cli.core.kv_transfer import KvTransfer
from dyn_cli.core.request import EngineOutput
from dyn_cli.ipc.channel import MessageChannel
from dyn_cli.ipc.transport import LinkSettings
from dyn_cli.kvcache.disk.identity import compute_space_id
from dyn_cli.kvcache.sharing.protocol import (
    HoldBlocks,
    SharingStarted,
    StartSharing,
    get_command_address,
)


class PullMeter:
    """Measures the rate of one rank's pulls."""

    _DECAY = 0.8
    _MEMORY_S = 60  # Slow pulls stop the router from asking for more, so they must be forgotten.

    def __init__(self) -> None:
        self._tokens = self._seconds = self._last_pull_at = 0.0

    @property
    def tokens_per_s(self) -> float:
        """The recent rate, or 0 if there was no recent pull."""
        is_recent = self._tokens and time.monotonic() - self._last_pull_at < self._MEMORY_S
        return self._tokens / self._seconds if is_recent else 0

    def record(self, tokens: int, seconds: float) -> None:
        decay = self._DECAY if self.tokens_per_s else 0
        self._tokens, self._seconds = self._tokens * decay + tokens, self._seconds * decay + seconds
        self._last_pull_at = time.monotonic()


class BlockSharing:
    """The client of the `SharingService` of each of an engine's data-parallel ranks."""

    def __init__(self, offload: OffloadConfig, block_size: int) -> None:
        self.addresses: list[str] = []
        self.meters: defaultdict[int, PullMeter] = defaultdict(PullMeter)
        self._offload = offload
        self._block_size = block_size

    async def start(
        self, info: EngineInfo, links: LinkSettings | None, host_tokens: int
    ) -> EngineInfo:
        """Have every rank serve its peers, and return `info` with what frontends need for that."""
        reply_type = tuple[SharingStarted | None, ErrorInfo | None]
        for dp_rank in range(info.dp_size):
            async with self._send(dp_rank, StartSharing(links), reply_type) as (started, failure):
                if failure:
                    raise failure.to_error()
                self.addresses.append(started.address)
        return replace(
            info,
            max_handoff_tokens=None if info.handoff_format else host_tokens,
            peer_addresses=tuple(self.addresses),
            peer_space=compute_space_id(started.description).hex(),
            handoff_format=info.handoff_format or started.description,
        )

    async def pull_before(
        self, outputs: AsyncGenerator[EngineOutput, None], dp_rank: int, transfer: KvTransfer
    ) -> AsyncGenerator[EngineOutput, None]:
        """Pull from `transfer.peer`, start `outputs`, and hold the blocks until the first one."""
        command = HoldBlocks(transfer.hashes, transfer.num_device_blocks, transfer.peer)
        started_at = time.monotonic()
        async with aclosing(outputs):
            async with AsyncExitStack() as hold:
                num_pulled = 0
                with suppress(HandoffFailed):  # That makes it a cache miss.
                    num_pulled = await hold.enter_async_context(self._send(dp_rank, command, int))
                if num_pulled:
                    seconds = time.monotonic() - started_at
                    self.meters[dp_rank].record(num_pulled * self._block_size, seconds)
                first = await anext(outputs, None)
            if first:
                yield first
            async for output in outputs:
                yield output

    @asynccontextmanager
    async def hold(self, dp_rank: int, transfer: KvTransfer) -> AsyncIterator[bytes]:
        """Keep a prefilled prompt's blocks in the host tier, and yield the handoff for them."""
        async with self._send(dp_rank, HoldBlocks(transfer.hashes), int):
            yield self.addresses[dp_rank].encode()

    @asynccontextmanager
    async def _send(self, dp_rank: int, command: object, reply_type: Any) -> AsyncIterator[Any]:
        """Yield the reply to a command, and keep its connection open until the block ends."""
        try:
            streams = await asyncio.open_unix_connection(
                get_command_address(self._offload, dp_rank)
            )
        except FileNotFoundError as error:  # It comes back once the run directory has.
            raise HandoffFailed("The socket of the worker's KV tiers was deleted.") from error
        except ConnectionError as error:
            raise EngineDied("its KV tiers are gone") from error
        channel: MessageChannel[Any, object] = MessageChannel(*streams, reply_type)
        try:
            channel.send(command)
            yield await channel.receive()
        except LinkError as error:
            raise EngineDied("its KV tiers are gone") from error
        finally:
            await channel.close()
