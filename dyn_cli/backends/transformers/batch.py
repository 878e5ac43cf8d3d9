"""Lays out one step's chunks as tensors: a single flat row of tokens, with no padding."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from dyn_cli.backends.batching.scheduler import TokenChunk
from dyn_cli.backends.transformers.kv_store import KVStore

_PADDING_ALLOWANCE = 256


@dataclass(slots=True)
class Group:
    """Chunks of equal length that share one attention call."""

    rows: Tensor
    """[sequences, queries]: where each query is in the flat row."""
    positions: Tensor
    """[sequences, queries]: where each query is in its own sequence."""
    slots: Tensor
    """[sequences, keys]: where each sequence's KV is. Short ones repeat their last slot."""
    _masks: dict[tuple[int | None, int], Tensor] = field(default_factory=dict)

    def mask(self, window: int | None, repeats: int) -> Tensor:
        """[sequences, 1, repeats * queries, keys]: True where a query may look."""
        if (window, repeats) not in self._masks:
            keys = torch.arange(self.slots.shape[1], device=self.slots.device)
            distance = self.positions[:, None, :, None] - keys
            visible = (distance >= 0) & (distance < window) if window else distance >= 0
            self._masks[window, repeats] = visible.repeat(1, 1, repeats, 1)
        return self._masks[window, repeats]


class Batch:
    def __init__(
        self, chunks: Sequence[TokenChunk], store: KVStore, block_size: int, device: torch.device
    ) -> None:
        rows, row = {}, 0
        for chunk in chunks:
            rows[chunk] = range(row, row := row + chunk.end - chunk.start)
        slots = {chunk: _slots(chunk, block_size) for chunk in chunks}

        def tensor(values: object) -> Tensor:
            return torch.tensor(values, dtype=torch.long, device=device)

        self.store = store
        self.token_ids = tensor([[t for c in chunks for t in c.job.token_ids[c.start : c.end]]])
        self.positions = tensor([[p for c in chunks for p in range(c.start, c.end)]])
        self.new_slots = torch.cat([slots[c][c.start :] for c in chunks]).to(device)
        self.logit_rows = tensor([rows[c][p - c.start] for c in chunks for p in _with_logits(c)])
        self.groups = [
            Group(
                tensor([rows[c] for c in group]),
                tensor([range(c.start, c.end) for c in group]),
                torch.stack([_pad(slots[c], group[-1].end) for c in group]).to(device),
            )
            for group in _groups(chunks)
        ]


def _with_logits(chunk: TokenChunk) -> list[int]:
    return [*chunk.scored, chunk.end - 1] if chunk.samples else [*chunk.scored]


def _slots(chunk: TokenChunk, block_size: int) -> Tensor:
    starts = torch.tensor(chunk.job.blocks)[:, None] * block_size
    return (starts + torch.arange(block_size)).flatten()[: chunk.end]


def _pad(slots: Tensor, length: int) -> Tensor:
    return torch.cat([slots, slots[-1:].expand(length - len(slots))])


def _groups(chunks: Sequence[TokenChunk]) -> Iterator[list[TokenChunk]]:
    """Each prefill alone, and decodes by length, so that one long context pads no short ones."""
    yield from ([chunk] for chunk in chunks if chunk.end - chunk.start > 1)
    group: list[TokenChunk] = []
    for chunk in sorted((c for c in chunks if c.end - c.start == 1), key=lambda c: c.end):
        if group and chunk.end > 2 * group[0].end + _PADDING_ALLOWANCE:
            yield group
            group = []
        group.append(chunk)
    if group:
        yield group
