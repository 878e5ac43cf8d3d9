"""The tensors that hold the transformers backend's KV cache."""

import torch
from torch import Tensor


class PagedKvCache:
    """The keys and values of each layer, as tensors of shape [num_slots, num_kv_heads, head_dim].

    A slot holds one token, and block `b` is the run of slots from `b * block_size`. A layer's
    tensors are allocated by its first write if they do not exist yet, which is how their shapes are
    discovered. The memory is never zeroed, so the OS commits it only as it is used, and no slot may
    be read before it is written.
    """

    def __init__(self, num_slots: int) -> None:
        self._num_slots = num_slots
        self.layers: dict[int, tuple[Tensor, Tensor]] = {}

    @property
    def bytes_per_slot(self) -> int:
        return sum(tensor.nbytes for tensor in self._list_tensors()) // self._num_slots

    def allocate_like(self, num_slots: int) -> "PagedKvCache":
        """Return an empty cache with the same layers and `num_slots` slots.

        All layers share one allocation, which makes a block quick to copy for KV offload.
        """
        templates = self._list_tensors()
        sizes = [num_slots * template[0].nbytes for template in templates]
        memory = torch.empty(sum(sizes), dtype=torch.uint8, device=templates[0].device)
        tensors = (
            part.view(template.dtype).view(num_slots, *template.shape[1:])
            for part, template in zip(memory.split_with_sizes(sizes), templates, strict=True)
        )
        cache = PagedKvCache(num_slots)
        cache.layers = {layer: (next(tensors), next(tensors)) for layer in self.layers}
        return cache

    def view_as_blocks(self, block_size: int) -> list[Tensor]:
        """View each tensor with the shape [num_blocks, block_size, num_kv_heads, head_dim]."""
        return [tensor.view(-1, block_size, *tensor.shape[1:]) for tensor in self._list_tensors()]

    def write(self, layer: int, slots: Tensor, keys: Tensor, values: Tensor) -> None:
        if layer not in self.layers:
            self.layers[layer] = self._allocate_tensor(keys), self._allocate_tensor(values)
        for stored, new in zip(self.layers[layer], (keys, values), strict=True):
            stored.index_copy_(0, slots, new)

    def read(self, layer: int, slots: Tensor) -> tuple[Tensor, Tensor]:
        """Gather the keys and values in `slots`, which has the shape [num_seqs, key_len].

        Both results have the shape [num_seqs, num_kv_heads, key_len, head_dim].
        """
        keys, values = (
            stored.index_select(0, slots.flatten()).view(*slots.shape, *stored.shape[1:])
            for stored in self.layers[layer]
        )
        return keys.transpose(1, 2), values.transpose(1, 2)

    def _list_tensors(self) -> list[Tensor]:
        return [tensor for layer in self.layers.values() for tensor in layer]

    def _allocate_tensor(self, template: Tensor) -> Tensor:
        return template.new_empty((self._num_slots, *template.shape[1:]))
