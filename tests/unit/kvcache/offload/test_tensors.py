"""Copies between torch tensors and host memory, for the ways in which engines lay out their KV."""

import ctypes

import pytest
import torch

from dyn_cli.core.errors import ConfigError
from dyn_cli.kvcache.offload.tensors import TensorCache

pytestmark = pytest.mark.slow
DEVICES = ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]


def make_random_tensor(*shape, device, dtype=torch.bfloat16):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(device, dtype)


# Each takes the number of blocks and the device.
LAYOUTS = {
    "layers outermost": lambda n, d: list(make_random_tensor(3, n, 2, 4, 8, device=d)),
    "blocks outermost": lambda n, d: list(make_random_tensor(n, 3, 2, 4, 8, device=d).unbind(1)),
    "permuted": lambda n, d: list(make_random_tensor(3, n, 4, 2, 8, device=d).transpose(2, 3)),
    "one head": lambda n, d: list(
        make_random_tensor(3, n, 4, 8, 1, device=d).permute(0, 1, 4, 2, 3)
    ),
    "heads outside blocks": lambda n, d: list(
        make_random_tensor(3, 2, n, 4, 8, device=d).transpose(1, 2)
    ),
    "tensors that differ": lambda n, d: [
        make_random_tensor(n, 3, device=d),
        make_random_tensor(n, 2, 4, device=d, dtype=torch.float32),
    ],
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_saved_blocks_load_into_a_cache_with_another_number_of_blocks(layout, device):
    saved_tensors, loaded_tensors = LAYOUTS[layout](5, device), LAYOUTS[layout](7, device)
    untouched = [tensor[1:6].clone() for tensor in loaded_tensors]
    source, target = TensorCache(saved_tensors), TensorCache(loaded_tensors)
    assert source.layout == target.layout
    assert source.block_bytes == sum(tensor[0].nbytes for tensor in saved_tensors)
    saved = memoryview(bytearray(3 * source.block_bytes))
    source.attach(saved)
    source.save([4, 1], [0, 2])()
    target.attach(memoryview(bytearray(saved)))
    target.load([0, 6], [2, 0])()
    for before, after, rest in zip(saved_tensors, loaded_tensors, untouched, strict=True):
        assert after[[0, 6]].equal(before[[1, 4]])
        assert after[1:6].equal(rest)


def test_caches_that_cannot_share_bytes_have_different_layouts():
    plain = LAYOUTS["layers outermost"](5, "cpu")
    others = [LAYOUTS["permuted"](5, "cpu"), [tensor.half() for tensor in plain], plain[:2]]
    assert len({TensorCache(tensors).layout for tensors in (plain, *others)}) == 4


def test_the_layout_string_is_stable():
    """The string enters the space on disk, so a change would orphan users' cached blocks."""
    layout = TensorCache(LAYOUTS["permuted"](5, "cpu"), "CPU_ATTN").layout
    processor = torch.backends.cpu.get_cpu_capability()
    assert layout == f"{processor}; CPU_ATTN; 3 x bfloat16 [2, 4, 8] order [2, 1, 3]"


def test_a_device_other_than_cuda_or_the_cpu_is_rejected():
    with pytest.raises(ConfigError, match="needs a CUDA device or the CPU, not meta"):
        TensorCache([torch.empty(2, 2, device="meta")])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_batch_copy_is_one_call_and_gives_the_same_bytes(layout):
    """`memmove` stands in for vLLM's `swap_blocks_batch`, which takes the same three arrays."""
    calls = []

    def batch_copy(sources, targets, sizes):
        assert all(t.dtype == torch.int64 and t.is_contiguous() for t in (sources, targets, sizes))
        calls.append(len(sizes))
        for piece in zip(targets.tolist(), sources.tolist(), sizes.tolist(), strict=True):
            ctypes.memmove(*piece)

    tensors = LAYOUTS[layout](7, "cpu")
    before = [tensor.clone() for tensor in tensors]
    plain, batched = TensorCache(tensors), TensorCache(tensors, batch_copy=batch_copy)
    hosts = [bytearray(5 * plain.block_bytes) for _ in range(2)]
    for cache, host in zip((plain, batched), hosts, strict=True):
        cache.attach(memoryview(host))
        cache.save([1, 2, 3, 6], [0, 1, 2, 4])()
    assert hosts[0] == hosts[1]

    batched.load_in_background([5, 0], [4, 1])()
    assert len(calls) == 2
    for old, new in zip(before, tensors, strict=True):
        assert new.equal(old[[2, 1, 2, 3, 4, 6, 6]])
