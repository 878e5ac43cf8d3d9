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
from dyn_cli.backends.llamacpp.model import LlamaContext, LlamaModel


def count_sequence_ids(config: SchedulerConfig) -> int:
    """Return how many of llama.cpp's sequence ids a `LlamaKvCache` uses."""
    # Each running sequence has its own id and one that pins its blocks. One more is for copying.
    return config.max_num_seqs * (2 if config.prefix_caching else 1) + 1


@dataclass(slots=True, eq=False)
class _ResidentSequence:
    """A sequence that has cells in llama.cpp's cache."""

    sequence_id: int
    block_ids: list[int]
    """The scheduler's own list, which it replaces when it releases the sequence's blocks."""
    num_settled_tokens: int
    """The leading tokens whose cells stay where they are, because they are adjacent or shared."""


class LlamaKvCache:
    """Gives each running sequence an id in llama.cpp, and fills it with its cached blocks."""

    def __init__(self, model: LlamaModel, context: LlamaContext, config: SchedulerConfig) -> None:
        self._context = context
        self._config = config
        self._pins_blocks = model.sliding_window > 0 and config.prefix_caching
        self._can_move_cells = not model.has_recurrent_layers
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

    def regroup_cells(self) -> None:
        """Make each sequence's latest cells adjacent, once it has a block's worth of them.

        A decode step puts the tokens of all sequences side by side, and attention over such
        interleaved cells is much slower. Copying them out and back in costs far less than that.
        """
        spans = {
            resident: range(resident.num_settled_tokens, seq.num_computed_tokens)
            for seq, resident in self._residents.items()
            if seq.num_computed_tokens > resident.num_settled_tokens
        }
        if all(len(span) < self._config.block_size for span in spans.values()):
            return
        if len(spans) > 1 and self._can_move_cells:
            # Free all the cells first, since llama.cpp always fills the lowest free ones.
            copies = [self._take_cells(each.sequence_id, span) for each, span in spans.items()]
            for (resident, span), data in zip(spans.items(), copies, strict=True):
                self._import_cells(resident.sequence_id, data, span)
        for resident, span in spans.items():
            resident.num_settled_tokens = span.stop

    def prepare_sequence(self, seq: ScheduledSequence) -> int:
        """Return a running sequence's id, after restoring its cached prefix if it is new."""
        resident = self._residents.get(seq)
        if resident is None:
            resident = _ResidentSequence(
                min(self._free_ids), seq.block_ids, seq.num_computed_tokens
            )
            self._free_ids.remove(resident.sequence_id)
            if seq.num_computed_tokens:
                self._restore_prefix(resident, seq.num_computed_tokens)
            self._residents[seq] = resident
        return resident.sequence_id

    def complete_chunk(self, chunk: TokenChunk) -> None:
        """Copy the blocks that a computed chunk has filled into the prefix cache."""
        resident, size = self._residents[chunk.seq], self._config.block_size
        if chunk.end - chunk.start > 1:  # a prefill's cells are already adjacent
            resident.num_settled_tokens = chunk.end
        if not self._config.prefix_caching:
            return
        for index in range(chunk.start // size, chunk.end // size):
            span = range(index * size, (index + 1) * size)
            block_id = chunk.seq.block_ids[index]
            self._saved_blocks[block_id] = self._export_cells(resident.sequence_id, span)
            self._pin_cells(resident.sequence_id, span.stop)

    def _restore_prefix(self, resident: _ResidentSequence, num_tokens: int) -> None:
        """Share each block with a running sequence that has it, or else load its saved copy."""
        size, sequence_id = self._config.block_size, resident.sequence_id
        holders = {n: other for other in self._residents.values() for n in other.block_ids}
        start = 0
        for holder, run in groupby(resident.block_ids[: num_tokens // size], holders.get):
            block_ids = list(run)
            end = start + len(block_ids) * size
            if holder is None:
                for block_id, first in zip(block_ids, range(start, end, size), strict=True):
                    span = range(first, first + size)
                    self._import_cells(sequence_id, self._saved_blocks[block_id], span)
            else:
                self._context.share_cells(holder.sequence_id, sequence_id, start, end)
                self._pin_cells(sequence_id, end)
                holder.num_settled_tokens = max(holder.num_settled_tokens, end)
            start = end

    def _export_cells(self, sequence_id: int, span: range) -> NDArray[np.uint8]:
        """Return a copy of some positions of a sequence. llama.cpp exports only whole sequences."""
        self._context.share_cells(sequence_id, self._copy_id, span.start, span.stop)
        data = self._context.export_sequence(self._copy_id)
        self._context.clear_sequence(self._copy_id)
        return data

    def _take_cells(self, sequence_id: int, span: range) -> NDArray[np.uint8]:
        """Return a copy of a sequence's last positions, and free their cells."""
        data = self._export_cells(sequence_id, span)
        self._context.clear_sequence(sequence_id, span.start)
        if self._pins_blocks:
            self._context.clear_sequence(self._get_pin_id(sequence_id), span.start)
        return data

    def _import_cells(self, sequence_id: int, data: NDArray[np.uint8], span: range) -> None:
        """Append the result of `_export_cells` to a sequence that ends where `span` starts."""
        self._context.import_sequence(self._copy_id, data)
        self._context.share_cells(self._copy_id, sequence_id, span.start, span.stop)
        self._context.clear_sequence(self._copy_id)
        self._pin_cells(sequence_id, span.stop - span.stop % self._config.block_size)

    def _pin_cells(self, sequence_id: int, end: int) -> None:
        """Keep a sequence's first `end` cells intact, so that a later sequence can share them.

        llama.cpp overwrites a cell that has left the sliding window, unless it has several ids.
        """
        if self._pins_blocks:
            self._context.share_cells(sequence_id, self._get_pin_id(sequence_id), 0, end)

    def _get_pin_id(self, sequence_id: int) -> int:
        return self._config.max_num_seqs + sequence_id
