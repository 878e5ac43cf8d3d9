"""`TensorCache`, the `DeviceCache` of an engine that keeps its KV in torch tensors.

The engine passes its tensors, usually one for each layer, each with the block as its first axis.
Their contents are opaque here. A block is the bytes of `tensor[block]` for each tensor in turn, in
the order in which they lie in memory. The `layout` string records that arrangement, so that only an
identical cache loads these bytes from disk. It enters the space on disk, and must not change.

On CUDA, saves and background loads run on their own streams, and overlap the engine's steps.
"""

import json
import math
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import groupby

import torch
from torch import Tensor

from dyn_cli.core.errors import ConfigError
from dyn_cli.kvcache.offload.block_copy import BatchCopy, BlockAddresses, copy_blocks
from dyn_cli.kvcache.offload.transfer_worker import PendingCopy


class TensorCache:
    """Copies one rank's blocks between the engine's tensors and host memory."""

    def __init__(
        self, tensors: Sequence[Tensor], kernels: str = "", batch_copy: BatchCopy | None = None
    ) -> None:
        """`kernels` names the attention kernels, which may pack tensors of one shape differently.

        With `batch_copy`, each load or save is one call, however its blocks are scattered.
        """
        self._batch_copy = batch_copy
        self._device = device = tensors[0].device
        if device.type not in ("cpu", "cuda"):  # elsewhere, dyn cannot tell when a copy has ended
            raise ConfigError(
                f"KV cache offloading needs a CUDA device or the CPU, not {device.type}. "
                "Remove the --dyn-kv-* options."
            )
        self._device_views = list(_stack_tensors([_view_as_bytes(tensor) for tensor in tensors]))
        self._host_views: list[Tensor] = []  # one of the same shape for each device view
        self._addresses: BlockAddresses | None = None
        self.block_bytes = sum(view[0].numel() for view in self._device_views)
        # Loads and saves each have a stream, so that both directions of the bus work at once.
        self._load_stream, self._save_stream = self._create_stream(), self._create_stream()
        runs = [
            f"{len(list(run))} x {kind}" for kind, run in groupby(map(_describe_tensor, tensors))
        ]
        self.layout = "; ".join(filter(None, [describe_processor(device), kernels, *runs]))

    def attach(self, host: memoryview) -> None:
        slots = torch.frombuffer(host, dtype=torch.uint8).view(-1, self.block_bytes)
        if self._device.type == "cuda":  # only copies to page-locked memory are asynchronous
            with torch.cuda.device(self._device):
                cuda = torch.cuda.cudart()  # type: ignore[no-untyped-call]
                torch.cuda.check_error(cuda.cudaHostRegister(slots.data_ptr(), slots.nbytes, 0))
        if self._batch_copy:
            self._addresses = BlockAddresses(self._device_views, slots)
        sizes = [view[0].numel() for view in self._device_views]
        parts = slots.split(sizes, dim=1)  # type: ignore[no-untyped-call]
        self._host_views = [
            part.unflatten(1, view.shape[1:])
            for part, view in zip(parts, self._device_views, strict=True)
        ]

    def load(self, blocks: Sequence[int], slots: Sequence[int]) -> PendingCopy:
        self._copy_to_device(blocks, slots)
        if self._device.type == "cpu":
            return lambda: None
        wait: PendingCopy = torch.cuda.current_stream(self._device).record_event().synchronize
        return wait

    def load_in_background(self, blocks: Sequence[int], slots: Sequence[int]) -> PendingCopy:
        return self._defer(partial(self._copy_to_device, blocks, slots), self._load_stream)

    def save(self, blocks: Sequence[int], slots: Sequence[int]) -> PendingCopy:
        return self._defer(partial(self._copy_to_host, blocks, slots), self._save_stream)

    def _create_stream(self) -> torch.cuda.Stream | None:
        if self._device.type == "cpu":
            return None
        return torch.cuda.Stream(self._device)  # type: ignore[no-untyped-call]

    def _defer(self, copy: PendingCopy, stream: torch.cuda.Stream | None) -> PendingCopy:
        """Make `copy` wait for the kernels that the engine has queued, but not for later ones."""
        if stream is None:
            return copy
        queued_so_far = torch.cuda.current_stream(self._device).record_event()

        def copy_on_stream() -> None:
            with torch.cuda.device(self._device), torch.cuda.stream(stream):
                stream.wait_event(queued_so_far)
                copy()
            stream.synchronize()

        return copy_on_stream

    def _copy_to_device(self, blocks: Sequence[int], slots: Sequence[int]) -> None:
        if self._batch_copy and self._addresses:
            device_addresses, host_addresses, sizes = self._addresses.locate(blocks, slots)
            self._batch_copy(host_addresses, device_addresses, sizes)
            return
        for device_view, host_view in zip(self._device_views, self._host_views, strict=True):
            copy_blocks(device_view, blocks, host_view, slots)

    def _copy_to_host(self, blocks: Sequence[int], slots: Sequence[int]) -> None:
        if self._batch_copy and self._addresses:
            device_addresses, host_addresses, sizes = self._addresses.locate(blocks, slots)
            self._batch_copy(device_addresses, host_addresses, sizes)
            return
        for device_view, host_view in zip(self._device_views, self._host_views, strict=True):
            copy_blocks(host_view, slots, device_view, blocks)


def describe_processor(device: torch.device) -> str:
    """Return the GPU's name or the CPU's instruction set. Kernels pack their KV to suit it."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return torch.backends.cpu.get_cpu_capability()


def _describe_tensor(tensor: Tensor) -> str:
    shape, order = json.dumps(tensor.shape[1:]), json.dumps(_find_memory_order(tensor))
    return f"{str(tensor.dtype).removeprefix('torch.')} {shape} order {order}"


def _find_memory_order(tensor: Tensor) -> list[int]:
    """Return the axes within a block, outermost in memory first.

    An axis of length 1 has no meaningful stride, so it always goes first.
    """
    shape, strides = tensor.shape, tensor.stride()
    return sorted(range(1, len(shape)), key=lambda n: -strides[n] if shape[n] > 1 else -math.inf)


def _view_as_bytes(tensor: Tensor) -> Tensor:
    return tensor.permute(0, *_find_memory_order(tensor)).view(torch.uint8)


def _stack_tensors(tensors: Sequence[Tensor]) -> Iterator[Tensor]:
    """Yield a view `[block, tensor, ...]` of each run of evenly spaced tensors in one allocation.

    A block then takes one copy instead of one for each layer. Its bytes are the same either way.
    """
    run: list[Tensor] = []
    for tensor in tensors:
        if run and not _continues_run(run, tensor):
            yield _view_as_stack(run)
            run = []
        run.append(tensor)
    yield _view_as_stack(run)


def _continues_run(run: Sequence[Tensor], tensor: Tensor) -> bool:
    first, gap = run[0], tensor.data_ptr() - run[-1].data_ptr()
    return (
        tensor.untyped_storage().data_ptr() == first.untyped_storage().data_ptr()
        and (tensor.shape, tensor.stride()) == (first.shape, first.stride())
        and gap > 0
        and (len(run) == 1 or gap == _measure_gap(run))
    )


def _view_as_stack(run: Sequence[Tensor]) -> Tensor:
    (num_blocks, *shape), (block_stride, *strides) = run[0].shape, run[0].stride()
    return run[0].as_strided(
        (num_blocks, len(run), *shape), (block_stride, _measure_gap(run), *strides)
    )


def _measure_gap(run: Sequence[Tensor]) -> int:
    """Return the distance in bytes from each tensor of a run to the next."""
    return run[1].data_ptr() - run[0].data_ptr() if len(run) > 1 else 0
