"""Stands in for KV with bytes that can be checked, so that a wrong load fails its request."""

from collections.abc import Sequence

from dyn_cli.backends.batching.scheduler import ScheduledRequest, SchedulerConfig, TokenChunk
from dyn_cli.core.blocks import DIGEST_BYTES
from dyn_cli.kvcache.offload.transfer_worker import PendingCopy

_BYTES_PER_TOKEN = 64


class SimCache:
    """A `DeviceCache` in which a full block is its own hash, over and over."""

    layout = "hashes"

    def __init__(self, limits: SchedulerConfig) -> None:
        self.block_bytes = limits.block_size * _BYTES_PER_TOKEN
        self._block_size = limits.block_size
        self._blocks = [b""] * limits.num_blocks
        self._host = memoryview(b"")

    def attach(self, host: memoryview) -> None:
        self._host = host

    def load(self, blocks: Sequence[int], slots: Sequence[int]) -> PendingCopy:
        for block, slot in zip(blocks, slots, strict=True):
            self._blocks[block] = bytes(self._slot(slot))
        return lambda: None

    def load_in_background(self, blocks: Sequence[int], slots: Sequence[int]) -> PendingCopy:
        return lambda: self.load(blocks, slots)()

    def save(self, blocks: Sequence[int], slots: Sequence[int]) -> PendingCopy:
        def copy() -> None:
            for block, slot in zip(blocks, slots, strict=True):
                self._slot(slot)[:] = self._blocks[block]

        return copy

    def compute(self, chunk: TokenChunk) -> bool:
        """False if the blocks that the job started from are not those of its tokens."""
        job, size = chunk.job, self._block_size
        for position in range(chunk.start // size, -(-chunk.end // size)):
            is_full = chunk.end >= (position + 1) * size
            self._blocks[job.blocks[position]] = self._bytes(job, position) if is_full else b""
        inherited = range(0 if job.generated else chunk.start // size)
        return all(self._blocks[job.blocks[n]] == self._bytes(job, n) for n in inherited)

    def _bytes(self, job: ScheduledRequest, position: int) -> bytes:
        return job.full_blocks(self._block_size)[position] * (self.block_bytes // DIGEST_BYTES)

    def _slot(self, slot: int) -> memoryview:
        return self._host[slot * self.block_bytes : (slot + 1) * self.block_bytes]
