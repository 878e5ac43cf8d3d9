"""Copies KV blocks between the device and host memory in as few calls as possible.

A call costs more than copying a small block does. `copy_blocks` makes one call for each run of
adjacent blocks. With an engine's batch copy kernel, `BlockAddresses` needs just one call in all.

Every tensor here holds bytes, and its first axis is the block.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

BatchCopy = Callable[[Tensor, Tensor, Tensor], Any]
"""Takes source addresses, target addresses and sizes, and copies them all on the current stream."""

# torch stages a strided copy in device memory, of which an engine leaves little free.
_MAX_RUN_BYTES = 32 * 2**20


@torch.inference_mode()
def copy_blocks(
    target: Tensor, target_blocks: Sequence[int], source: Tensor, source_blocks: Sequence[int]
) -> None:
    """Copy each source block to the target block at the same position in its list."""
    max_run = max(1, _MAX_RUN_BYTES // target[0].numel())
    for target_start, source_start, length in _find_runs(target_blocks, source_blocks, max_run):
        target_run = target[target_start : target_start + length]
        source_run = source[source_start : source_start + length]
        if target.is_cpu and source.is_cpu:
            # torch would start a second OpenMP thread pool here, which slows the engine's own.
            target_run.numpy()[...] = source_run.numpy()
        else:
            target_run.copy_(source_run, non_blocking=True)


def _find_runs(
    targets: Sequence[int], sources: Sequence[int], max_length: int
) -> Iterator[tuple[int, int, int]]:
    """Yield the first target, first source and length of each run that is adjacent in both."""
    start = 0
    for n in range(1, len(targets) + 1):
        is_adjacent = (
            n < len(targets)
            and targets[n] == targets[n - 1] + 1
            and sources[n] == sources[n - 1] + 1
        )
        if not is_adjacent or n - start == max_length:
            yield targets[start], sources[start], n - start
            start = n


class BlockAddresses:
    """Computes the arguments of a `BatchCopy`.

    On the device, a block consists of several contiguous pieces, such as one for each layer. In its
    row of the host tensor those pieces follow each other, in the order of the device tensors.
    """

    def __init__(self, device_tensors: Sequence[Tensor], host: Tensor) -> None:
        pieces = [piece for tensor in device_tensors for piece in _find_contiguous_pieces(tensor)]
        self._device_starts, self._device_strides, self._sizes = np.array(pieces, np.int64).T
        self._host_starts = host.data_ptr() + np.cumsum(self._sizes) - self._sizes
        self._host_stride = host.stride(0)

    def locate(self, blocks: Sequence[int], slots: Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
        """Return the device addresses, host addresses and sizes of the pieces of these blocks."""
        device = self._device_starts + _as_column(blocks) * self._device_strides
        host = self._host_starts + _as_column(slots) * self._host_stride
        sizes = np.tile(self._sizes, len(blocks))
        return torch.from_numpy(device.ravel()), torch.from_numpy(host.ravel()), torch.tensor(sizes)


def _find_contiguous_pieces(tensor: Tensor) -> list[tuple[int, int, int]]:
    """Return each contiguous piece of block 0: its address, the stride between blocks, its size."""
    axes, size = list(zip(tensor.shape[1:], tensor.stride()[1:], strict=True)), 1
    # Merge the innermost axes into one piece for as long as they leave no gap.
    while axes:
        length, stride = axes[-1]
        if stride != size and length != 1:
            break
        size *= length
        axes.pop()
    starts = [tensor.data_ptr()]
    for length, stride in axes:
        starts = [start + n * stride for start in starts for n in range(length)]
    return [(start, tensor.stride(0), size) for start in starts]


def _as_column(numbers: Sequence[int]) -> NDArray[np.int64]:
    return np.array(numbers, np.int64)[:, None]
