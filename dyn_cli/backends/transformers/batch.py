"""The input tensors of one step. All chunks are packed into one row of tokens, without padding."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from dyn_cli.backends.batching.scheduler import TokenChunk
from dyn_cli.backends.transformers.kv_cache import PagedKvCache

# Decodes share an attention call while the longest context is at most twice the shortest plus this.
_PADDING_ALLOWANCE_TOKENS = 256


@dataclass(slots=True)
class AttentionGroup:
    """Chunks with the same number of query tokens, which share one attention call."""

    rows: Tensor
    """[num_seqs, query_len]: each query's index in the packed row."""
    positions: Tensor
    """[num_seqs, query_len]: each query's position in its own sequence."""
    slots: Tensor
    """[num_seqs, key_len]: each sequence's KV cache slots, padded by repeating the last one."""
    _masks: dict[tuple[int | None, int], Tensor] = field(default_factory=dict)

    def get_mask(self, sliding_window: int | None, heads_per_kv_head: int) -> Tensor:
        """Return the causal mask, which is true where a query may attend to a key.

        The shape is [num_seqs, 1, heads_per_kv_head * query_len, key_len]. Layers share each mask.
        """
        key = sliding_window, heads_per_kv_head
        if key not in self._masks:
            key_positions = torch.arange(self.slots.shape[1], device=self.slots.device)
            distance = self.positions[:, None, :, None] - key_positions
            visible = distance >= 0
            if sliding_window:
                visible &= distance < sliding_window
            self._masks[key] = visible.repeat(1, 1, heads_per_kv_head, 1)
        return self._masks[key]


class InputBatch:
    """The model's inputs for one step, and the metadata that `paged_attention` needs."""

    def __init__(
        self,
        chunks: Sequence[TokenChunk],
        kv_cache: PagedKvCache,
        block_size: int,
        device: torch.device,
    ) -> None:
        token_ids: list[int] = []
        positions: list[int] = []
        logits_indices: list[int] = []
        rows: dict[TokenChunk, range] = {}
        for chunk in chunks:
            first_row = len(token_ids)
            token_ids += chunk.seq.token_ids[chunk.start : chunk.end]
            positions += range(chunk.start, chunk.end)
            rows[chunk] = range(first_row, len(token_ids))
            logits_indices += (first_row + n - chunk.start for n in chunk.logprob_positions)
            if chunk.needs_sampling:
                logits_indices.append(rows[chunk][-1])
        slots = {chunk: _compute_slots(chunk, block_size) for chunk in chunks}

        def to_tensor(values: object) -> Tensor:
            return torch.tensor(values, dtype=torch.long, device=device)

        def build_group(members: list[TokenChunk]) -> AttentionGroup:
            key_len = members[-1].end
            return AttentionGroup(
                rows=to_tensor([rows[chunk] for chunk in members]),
                positions=to_tensor([range(chunk.start, chunk.end) for chunk in members]),
                slots=torch.stack([_pad(slots[chunk], key_len) for chunk in members]).to(device),
            )

        self.kv_cache = kv_cache
        self.token_ids = to_tensor([token_ids])
        self.positions = to_tensor([positions])
        self.slot_mapping = torch.cat([slots[chunk][chunk.start :] for chunk in chunks]).to(device)
        """The KV cache slot that each token is written to."""
        self.logits_indices = to_tensor(logits_indices)
        """The tokens whose logits are needed, for prompt logprobs or for sampling."""
        self.groups = [build_group(members) for members in _group_chunks(chunks)]


def _compute_slots(chunk: TokenChunk, block_size: int) -> Tensor:
    """Return the KV cache slot of every token of the sequence, up to the end of the chunk."""
    block_starts = torch.tensor(chunk.seq.block_ids)[:, None] * block_size
    return (block_starts + torch.arange(block_size)).flatten()[: chunk.end]


def _pad(slots: Tensor, length: int) -> Tensor:
    return torch.cat([slots, slots[-1:].expand(length - len(slots))])


def _group_chunks(chunks: Sequence[TokenChunk]) -> Iterator[list[TokenChunk]]:
    """Yield the chunks of each attention call, with the longest context last.

    Each prefill runs alone. Decodes are grouped by context length, so that one long context does
    not make all the short ones pay for padding.
    """
    yield from ([chunk] for chunk in chunks if chunk.end - chunk.start > 1)
    decodes = [chunk for chunk in chunks if chunk.end - chunk.start == 1]
    group: list[TokenChunk] = []
    for chunk in sorted(decodes, key=lambda chunk: chunk.end):
        if group and chunk.end > 2 * group[0].end + _PADDING_ALLOWANCE_TOKENS:
            yield group
            group = []
        group.append(chunk)
    if group:
        yield group
