"""A simulated KV cache with verifiable contents, so that a wrong load fails its request."""

from collections.abc import Sequence

from dyn_cli.backends.batching.scheduler import ScheduledSequence, SchedulerConfig, TokenChunk, cdiv
from dyn_cli.core.blocks import DIGEST_BYTES
from dyn_cli.kvcache.offload.transfer_worker import PendingCopy

_BYTES_PER_TOKEN = 64


class SimKvCache:
    """A `DeviceCache` in which each full block holds its own block hash, repeated to fill it.

    sim creates one only with KV offload, which needs bytes to copy.
    """

    layout = "hashes"  # part of the disk cache's keys, so it must not change

    def __init__(self, config: SchedulerConfig) -> None:
        self.block_bytes = config.block_size * _BYTES_PER_TOKEN
        self._block_size = config.block_size
        self._blocks = [b""] * config.num_blocks
        self._host = memoryview(b"")

    def attach(self, host: memoryview) -> None:
        self._host = host

    def load(self, blocks: Sequence[int], slots: Sequence[int]) -> PendingCopy:
        for block, slot in zip(blocks, slots, strict=True):
            self._blocks[block] = bytes(self._view_slot(slot))
        return lambda: None

    def load_in_background(self, blocks: Sequence[int], slots: Sequence[int]) -> PendingCopy:
        return lambda: self.load(blocks, slots)()

    def save(self, blocks: Sequence[int], slots: Sequence[int]) -> PendingCopy:
        def copy() -> None:
            for block, slot in zip(blocks, slots, strict=True):
                self._view_slot(slot)[:] = self._blocks[block]

        return copy

    def write_chunk(self, chunk: TokenChunk) -> None:
        """Overwrite the blocks that a chunk computes. A partly filled block is left empty."""
        seq, block_size = chunk.seq, self._block_size
        for index in range(chunk.start // block_size, cdiv(chunk.end, block_size)):
            is_full = chunk.end >= (index + 1) * block_size
            self._blocks[seq.block_ids[index]] = self._build_block(seq, index) if is_full else b""

    def has_valid_prefix(self, chunk: TokenChunk) -> bool:
        """Return whether the blocks before a prefill chunk hold that sequence's own tokens."""
        seq = chunk.seq
        if seq.num_generated:  # checking at every decode step would take quadratic time
            return True
        return all(
            self._blocks[seq.block_ids[index]] == self._build_block(seq, index)
            for index in range(chunk.start // self._block_size)
        )

    def _build_block(self, seq: ScheduledSequence, index: int) -> bytes:
        return seq.hash_full_blocks(self._block_size)[index] * (self.block_bytes // DIGEST_BYTES)

    def _view_slot(self, slot: int) -> memoryview:
        return self._host[slot * self.block_bytes : (slot + 1) * self.block_bytes]
