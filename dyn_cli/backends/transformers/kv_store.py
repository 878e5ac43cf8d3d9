"""The tensors behind the block pool."""

import torch
from torch import Tensor


class KVStore:
    """Per layer, keys and values of shape [slots, heads, width], made at the latest by a write.

    Block `b` is the contiguous slots from `b * block_size`. The memory is never zeroed, so the
    system commits it only as it is used, and no slot may be read before it is written.
    """

    def __init__(self, num_slots: int) -> None:
        self._num_slots = num_slots
        self.layers: dict[int, tuple[Tensor, Tensor]] = {}

    @property
    def bytes_per_slot(self) -> int:
        return sum(tensor.nbytes for tensor in self._tensors()) // self._num_slots

    def resized(self, num_slots: int) -> "KVStore":
        """An empty one for the same layers, in one allocation so that a block is quick to copy."""
        store, ours = KVStore(num_slots), self._tensors()
        sizes = [num_slots * tensor[0].nbytes for tensor in ours]
        memory = torch.empty(sum(sizes), dtype=torch.uint8, device=ours[0].device)
        theirs = (
            part.view(like.dtype).view(num_slots, *like.shape[1:])
            for part, like in zip(memory.split_with_sizes(sizes), ours, strict=True)
        )
        store.layers = {layer: (next(theirs), next(theirs)) for layer in self.layers}
        return store

    def by_block(self, block_size: int) -> list[Tensor]:
        return [tensor.view(-1, block_size, *tensor.shape[1:]) for tensor in self._tensors()]

    def write(self, layer: int, slots: Tensor, keys: Tensor, values: Tensor) -> None:
        if layer not in self.layers:
            self.layers[layer] = self._allocate(keys), self._allocate(values)
        for stored, new in zip(self.layers[layer], (keys, values), strict=True):
            stored.index_copy_(0, slots, new)

    def read(self, layer: int, slots: Tensor) -> tuple[Tensor, Tensor]:
        """From slots [sequences, length] to tensors [sequences, heads, length, width]."""
        keys, values = (
            stored.index_select(0, slots.flatten()).view(*slots.shape, *stored.shape[1:])
            for stored in self.layers[layer]
        )
        return keys.transpose(1, 2), values.transpose(1, 2)

    def _tensors(self) -> list[Tensor]:
        return [tensor for layer in self.layers.values() for tensor in layer]

    def _allocate(self, like: Tensor) -> Tensor:
        return torch.empty((self._num_slots, *like.shape[1:]), dtype=like.dtype, device=like.device)
