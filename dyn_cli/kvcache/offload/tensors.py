"""A `DeviceCache` over an engine's torch tensors."""

import json
import math
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import groupby

import torch
from torch import Tensor

from dyn_cli.core.errors import ConfigError
from dyn_cli.kvcache.offload.block_copy import BatchCopy, BlockAddresses, copy_runs
from dyn_cli.kvcache.offload.transfer_worker import PendingCopy


class TensorCache:
    def __init__(
        self, planes: Sequence[Tensor], kernels: str = "", batch_copy: BatchCopy | None = None
    ) -> None:
        """The first axis of each plane is the blocks. `kernels` names what arranges the rest.

        With `batch_copy`, each load or save is one call, however its blocks are scattered.
        """
        self._batch_copy = batch_copy
        self._device = device = planes[0].device
        if device.type not in ("cpu", "cuda"):  # there would be no knowing when a copy has ended
            raise ConfigError(f"The KV tiers do not work on {device.type}. Leave out --dyn-kv-*.")
        self._stacks = list(_stacked([_as_bytes(plane) for plane in planes]))
        self._host: list[Tensor] = []
        self.block_bytes = sum(stack[0].numel() for stack in self._stacks)
        # Loads and saves each have a stream, so that both directions of the bus work at once.
        self._load_stream, self._save_stream = self._new_stream(), self._new_stream()
        runs = [f"{len(list(run))} x {kind}" for kind, run in groupby(map(_describe, planes))]
        self.layout = "; ".join(filter(None, [describe_processor(device), kernels, *runs]))

    def attach(self, host: memoryview) -> None:
        slots = torch.frombuffer(host, dtype=torch.uint8).view(-1, self.block_bytes)
        if self._device.type == "cuda":
            with torch.cuda.device(self._device):
                cuda = torch.cuda.cudart()  # type: ignore[no-untyped-call]
                torch.cuda.check_error(cuda.cudaHostRegister(slots.data_ptr(), slots.nbytes, 0))
        self._addresses = BlockAddresses(self._stacks, slots) if self._batch_copy else None
        parts = slots.split([stack[0].numel() for stack in self._stacks], dim=1)  # type: ignore[no-untyped-call]
        self._host = [
            part.unflatten(1, stack.shape[1:])
            for part, stack in zip(parts, self._stacks, strict=True)
        ]

    def load(self, blocks: Sequence[int], slots: Sequence[int]) -> PendingCopy:
        self._copy_in(blocks, slots)
        if self._device.type == "cpu":
            return lambda: None
        arrived: PendingCopy = torch.cuda.current_stream(self._device).record_event().synchronize
        return arrived

    def load_in_background(self, blocks: Sequence[int], slots: Sequence[int]) -> PendingCopy:
        return self._defer(partial(self._copy_in, blocks, slots), self._load_stream)

    def save(self, blocks: Sequence[int], slots: Sequence[int]) -> PendingCopy:
        return self._defer(partial(self._copy_out, blocks, slots), self._save_stream)

    def _new_stream(self) -> torch.cuda.Stream | None:
        if self._device.type == "cpu":
            return None
        return torch.cuda.Stream(self._device)  # type: ignore[no-untyped-call]

    def _defer(self, copy: PendingCopy, stream: torch.cuda.Stream | None) -> PendingCopy:
        """Order `copy` after what the engine has queued so far, and beside its later steps."""
        if stream is None:
            return copy
        queued_so_far = torch.cuda.current_stream(self._device).record_event()

        def copy_on_stream() -> None:
            with torch.cuda.device(self._device), torch.cuda.stream(stream):
                stream.wait_event(queued_so_far)
                copy()
            stream.synchronize()

        return copy_on_stream

    def _copy_in(self, blocks: Sequence[int], slots: Sequence[int]) -> None:
        if self._batch_copy and self._addresses:
            device, host, sizes = self._addresses.of(blocks, slots)
            self._batch_copy(host, device, sizes)
            return
        for stack, host in zip(self._stacks, self._host, strict=True):
            copy_runs(stack, blocks, host, slots)

    def _copy_out(self, blocks: Sequence[int], slots: Sequence[int]) -> None:
        if self._batch_copy and self._addresses:
            self._batch_copy(*self._addresses.of(blocks, slots))
            return
        for stack, host in zip(self._stacks, self._host, strict=True):
            copy_runs(host, slots, stack, blocks)


def describe_processor(device: torch.device) -> str:
    """Kernels pack their KV to suit it."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return torch.backends.cpu.get_cpu_capability()


def _memory_order(plane: Tensor) -> list[int]:
    """The outermost axis first. One of length 1 has no meaningful stride."""
    shape, strides = plane.shape, plane.stride()
    return sorted(range(1, len(shape)), key=lambda n: -strides[n] if shape[n] > 1 else -math.inf)


def _describe(plane: Tensor) -> str:
    shape, order = json.dumps(plane.shape[1:]), json.dumps(_memory_order(plane))
    return f"{str(plane.dtype).removeprefix('torch.')} {shape} order {order}"


def _as_bytes(plane: Tensor) -> Tensor:
    return plane.permute(0, *_memory_order(plane)).view(torch.uint8)


def _stacked(planes: Sequence[Tensor]) -> Iterator[Tensor]:
    """Views of shape [blocks, planes, ...] over planes that are evenly spaced in one allocation.

    A block then takes one copy and not one for each layer. Its bytes are the same either way.
    """
    run: list[Tensor] = []
    for plane in planes:
        if run and not _continues(run, plane):
            yield _stack(run)
            run = []
        run.append(plane)
    yield _stack(run)


def _continues(run: Sequence[Tensor], plane: Tensor) -> bool:
    def kind(tensor: Tensor) -> object:
        return tensor.untyped_storage().data_ptr(), tensor.shape, tensor.stride()

    gap = plane.data_ptr() - run[-1].data_ptr()
    return kind(plane) == kind(run[0]) and gap > 0 and (len(run) == 1 or gap == _gap(run))


def _stack(run: Sequence[Tensor]) -> Tensor:
    (blocks, *shape), (block_stride, *strides) = run[0].shape, run[0].stride()
    return run[0].as_strided((blocks, len(run), *shape), (block_stride, _gap(run), *strides))


def _gap(run: Sequence[Tensor]) -> int:
    return run[1].data_ptr() - run[0].data_ptr() if len(run) > 1 else 0
