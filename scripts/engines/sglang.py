"""Installed as `sgl_kernel` in the test environment, since no registry has SGLang's CPU kernels.

With `--attention-backend torch_native`, SGLang imports many of them and calls one: the hash
behind seeded sampling.
"""

import builtins
import functools
import zlib
from types import SimpleNamespace

import torch


@torch.library.custom_op("sgl_kernel::murmur_hash32_cpu", mutates_args=())
def _hash(seeds: torch.Tensor, positions: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
    """Not MurmurHash, but like it a function of seed, position and column alone."""
    rows = []
    for pair in zip(seeds.tolist(), positions.tolist(), strict=True):
        generator = torch.Generator().manual_seed(zlib.crc32(repr(pair).encode()))
        rows.append(torch.randint(2**32, columns.shape, generator=generator))
    return torch.stack(rows)


def _unpinned(make):
    @functools.wraps(make)
    def make_unpinned(*args, pin_memory=False, **options):
        return make(*args, **options)

    return make_unpinned


# SGLang's LoRA code asks for pinned memory, which only an accelerator has.
torch.tensor, torch.zeros = _unpinned(torch.tensor), _unpinned(torch.zeros)
torch.Tensor.pin_memory = lambda tensor: tensor
torch.cuda.cudart = lambda: SimpleNamespace(cudaHostRegister=lambda *_: 0)  # and so does HiCache


def _copy_pages(src_layers, dst_layers, src_indices, dst_indices, page_size):
    for source, target in zip(src_layers, dst_layers, strict=True):
        target[dst_indices] = source[src_indices]


# HiCache calls this kernel on any device, but imports it only beside an accelerator.
builtins.transfer_kv_direct = _copy_pages


def __getattr__(name):
    def absent(*_, **__):
        raise NotImplementedError(f"The test environment has no kernel {name}.")

    if name.endswith("_cpu"):
        return absent
    raise AttributeError(name)


class _KernelNamespace(type(torch.ops.sgl_kernel)):
    """Vision models look their kernels up in `torch.ops` when they are imported."""

    def __getattr__(self, name):
        try:
            return super().__getattr__(name)
        except AttributeError:
            return __getattr__(name)


torch.ops.sgl_kernel.__class__ = _KernelNamespace
