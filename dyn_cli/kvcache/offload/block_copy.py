"""Copies KV blocks between two sets of tensors, with few calls.

Each tensor holds bytes, and its first axis is the blocks.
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
def copy_runs(target: Tensor, to: Sequence[int], source: Tensor, of: Sequence[int]) -> None:
    """Copy block `of[n]` to block `to[n]`, with one call for each run of adjacent blocks."""
    longest = max(1, _MAX_RUN_BYTES // target[0].numel())
    for first_to, first_of, count in _find_runs(to, of, longest):
        into, out_of = target[first_to : first_to + count], source[first_of : first_of + count]
        if target.is_cpu and source.is_cpu:
            # torch would start a second team of threads, which slows the engine's own.
            into.numpy()[...] = out_of.numpy()
        else:
            into.copy_(out_of, non_blocking=True)


def _find_runs(
    to: Sequence[int], of: Sequence[int], longest: int
) -> Iterator[tuple[int, int, int]]:
    start = 0
    for n in range(1, len(to) + 1):
        continues = n < len(to) and to[n] == to[n - 1] + 1 and of[n] == of[n - 1] + 1
        if not continues or n - start == longest:
            yield to[start], of[start], n - start
            start = n


class BlockAddresses:
    """The address of each contiguous piece of any block, on the device and in host memory."""

    def __init__(self, stacks: Sequence[Tensor], host: Tensor) -> None:
        """A block's pieces lie one after another in its row of `host`, in the order of `stacks`."""
        pieces = [piece for stack in stacks for piece in _find_pieces(stack)]
        self._device_starts, self._device_strides, self._sizes = np.array(pieces, np.int64).T
        self._host_starts = host.data_ptr() + np.cumsum(self._sizes) - self._sizes
        self._host_stride = host.stride(0)

    def of(self, blocks: Sequence[int], slots: Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
        """Return the device addresses, host addresses and sizes of the pieces of these blocks."""
        device = self._device_starts + _as_column(blocks) * self._device_strides
        host = self._host_starts + _as_column(slots) * self._host_stride
        sizes = np.tile(self._sizes, len(blocks))
        return torch.from_numpy(device.ravel()), torch.from_numpy(host.ravel()), torch.tensor(sizes)


def _find_pieces(stack: Tensor) -> list[tuple[int, int, int]]:
    """Return each contiguous piece of block 0: its address, the stride between blocks, its size."""
    axes, size = list(zip(stack.shape[1:], stack.stride()[1:], strict=True)), 1
    while axes and (axes[-1][1] == size or axes[-1][0] == 1):
        size *= axes.pop()[0]
    starts = [stack.data_ptr()]
    for length, stride in axes:
        starts = [start + n * stride for start in starts for n in range(length)]
    return [(start, stack.stride(0), size) for start in starts]


def _as_column(numbers: Sequence[int]) -> NDArray[np.int64]:
    return np.array(numbers, np.int64)[:, None]
