"""Maps the scheduler's blocks onto llama.cpp's KV cache, which knows only sequences.

llama.cpp's attention visits every cell up to the last one in use, whichever sequence it belongs to.
Finished prompts that stayed in its cache would therefore slow down every later token. So its cache
holds only the running sequences, and the prefix cache is a copy of each full block outside of it.

Running sequences that share a block also share its cells. The cells in use thus never exceed the
tokens of the blocks that the scheduler has allocated.
"""

from dataclasses import dataclass
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from dyn_cli.backends.batching.scheduler import ScheduledSequence, SchedulerConfig, TokenChunk
from dyn_cli.backends.llamacpp.model import LlamaContext


def count_sequence_ids(config: SchedulerConfig) -> int:
    """Return how many of llama.cpp's sequence ids a `LlamaKvCache` uses."""
    # Each running sequence has its own id and one that pins its blocks. One more is for copying.
    return 2 * config.max_num_seqs + 1 if config.prefix_caching else config.max_num_seqs


@dataclass(frozen=True, slots=True, eq=False)
class _ResidentSequence:
    """A sequence that has cells in llama.cpp's cache."""

    sequence_id: int
    block_ids: list[int]
    """The scheduler's own list, which it replaces when it releases the sequence's blocks."""


class LlamaKvCache:
    """Gives each running sequence an id in llama.cpp, and fills it with its cached blocks."""

    def __init__(
        self, context: LlamaContext, config: SchedulerConfig, *, has_sliding_window: bool
    ) -> None:
        self._context = context
        self._config = config
        self._has_sliding_window = has_sliding_window
        self._copy_id = count_sequence_ids(config) - 1
        self._free_ids = set(range(config.max_num_seqs))
        self._residents: dict[ScheduledSequence, _ResidentSequence] = {}
        self._saved_blocks: dict[int, NDArray[np.uint8]] = {}

    def drop_released_sequences(self) -> None:
        """Free the cells of the sequences that have finished or were preempted. Call this first."""
        for seq, resident in list(self._residents.items()):
            if seq.block_ids is not resident.block_ids:
                del self._residents[seq]
                self._context.clear_sequence(resident.sequence_id)
                if self._pins_blocks:
                    self._context.clear_sequence(self._get_pin_id(resident.sequence_id))
                self._free_ids.add(resident.sequence_id)

    def prepare_sequence(self, seq: ScheduledSequence) -> int:
        """Return a running sequence's id, after restoring its cached prefix if it is new."""
        resident = self._residents.get(seq)
        if resident is None:
            resident = _ResidentSequence(min(self._free_ids), seq.block_ids)
            self._free_ids.remove(resident.sequence_id)
            if seq.num_computed_tokens:
                self._restore_prefix(resident, seq.num_computed_tokens)
            self._residents[seq] = resident
        return resident.sequence_id

    def save_full_blocks(self, chunk: TokenChunk) -> None:
        """Copy the blocks that a computed chunk has filled into the prefix cache."""
        if not self._config.prefix_caching:
            return
        context, size = self._context, self._config.block_size
        for index in range(chunk.start // size, chunk.end // size):
            sequence_id = self._residents[chunk.seq].sequence_id
            context.share_cells(sequence_id, self._copy_id, index * size, (index + 1) * size)
            self._saved_blocks[chunk.seq.block_ids[index]] = context.export_sequence(self._copy_id)
            context.clear_sequence(self._copy_id)
            self._pin_cells(sequence_id, (index + 1) * size)

    def _restore_prefix(self, resident: _ResidentSequence, num_tokens: int) -> None:
        """Share each block with a running sequence that has it, or else load its saved copy."""
        context, size = self._context, self._config.block_size
        holders = {
            block_id: other.sequence_id
            for other in self._residents.values()
            for block_id in other.block_ids
        }
        start = 0
        for holder_id, run in groupby(resident.block_ids[: num_tokens // size], holders.get):
            block_ids = list(run)
            end = start + len(block_ids) * size
            if holder_id is None:
                for block_id in block_ids:
                    context.import_sequence(self._copy_id, self._saved_blocks[block_id])
                    context.share_cells(self._copy_id, resident.sequence_id, start, end)
                    context.clear_sequence(self._copy_id)
                    self._pin_cells(resident.sequence_id, end)
            else:
                context.share_cells(holder_id, resident.sequence_id, start, end)
                self._pin_cells(resident.sequence_id, end)
            start = end

    def _pin_cells(self, sequence_id: int, end: int) -> None:
        """Keep a sequence's first `end` cells intact, so that a later sequence can share them.

        llama.cpp overwrites a cell that has left the sliding window, unless it has several ids.
        """
        if self._pins_blocks:
            self._context.share_cells(sequence_id, self._get_pin_id(sequence_id), 0, end)

    @property
    def _pins_blocks(self) -> bool:
        return self._has_sliding_window and self._config.prefix_caching

    def _get_pin_id(self, sequence_id: int) -> int:
        return self._config.max_num_seqs + sequence_id
