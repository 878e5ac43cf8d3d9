import ctypes

import pytest
import torch

from dyn_cli.kvcache.offload.tensors import TensorCache

pytestmark = pytest.mark.slow
DEVICES = ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]


def noise(*shape, device, dtype=torch.bfloat16):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(device, dtype)


LAYOUTS = {
    "layers outermost": lambda n, d: list(noise(3, n, 2, 4, 8, device=d)),
    "blocks outermost": lambda n, d: list(noise(n, 3, 2, 4, 8, device=d).unbind(1)),
    "permuted": lambda n, d: list(noise(3, n, 4, 2, 8, device=d).transpose(2, 3)),
    "one head": lambda n, d: list(noise(3, n, 4, 8, 1, device=d).permute(0, 1, 4, 2, 3)),
    "heads outside blocks": lambda n, d: list(noise(3, 2, n, 4, 8, device=d).transpose(1, 2)),
    "unlike": lambda n, d: [noise(n, 3, device=d), noise(n, 2, 4, device=d, dtype=torch.float32)],
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_blocks_go_to_the_host_and_into_a_cache_of_another_size(layout, device):
    ours, theirs = LAYOUTS[layout](5, device), LAYOUTS[layout](7, device)
    untouched = [plane[1:6].clone() for plane in theirs]
    source, target = TensorCache(ours), TensorCache(theirs)
    assert source.layout == target.layout
    assert source.block_bytes == sum(plane[0].nbytes for plane in ours)
    source.attach(saved := memoryview(bytearray(3 * source.block_bytes)))
    source.save([4, 1], [0, 2])()
    target.attach(memoryview(bytearray(saved)))
    target.load([0, 6], [2, 0])()
    for before, after, rest in zip(ours, theirs, untouched, strict=True):
        assert after[[0, 6]].equal(before[[1, 4]])
        assert after[1:6].equal(rest)


def test_layouts_that_cannot_share_bytes_differ():
    plain = LAYOUTS["layers outermost"](5, "cpu")
    others = [LAYOUTS["permuted"](5, "cpu"), [plane.half() for plane in plain], plain[:2]]
    assert len({TensorCache(planes).layout for planes in (plain, *others)}) == 4


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_batch_copy_is_one_call_and_gives_the_same_bytes(layout):
    """`memmove` stands in for vLLM's `swap_blocks_batch`, which takes the same three arrays."""
    calls = []

    def batch_copy(sources, targets, sizes):
        assert {(t.dtype, t.is_contiguous()) for t in (sources, targets, sizes)} == {
            (torch.int64, True)
        }
        calls.append(len(sizes))
        for piece in zip(targets.tolist(), sources.tolist(), sizes.tolist(), strict=True):
            ctypes.memmove(*piece)

    planes = LAYOUTS[layout](7, "cpu")
    before = [plane.clone() for plane in planes]
    plain, batched = TensorCache(planes), TensorCache(planes, batch_copy=batch_copy)
    hosts = [bytearray(5 * plain.block_bytes) for _ in range(2)]
    for cache, host in zip((plain, batched), hosts, strict=True):
        cache.attach(memoryview(host))
        cache.save([1, 2, 3, 6], [0, 1, 2, 4])()
    assert hosts[0] == hosts[1]

    batched.load_in_background([5, 0], [4, 1])()
    assert len(calls) == 2
    for old, new in zip(before, planes, strict=True):
        assert new.equal(old[[2, 1, 2, 3, 4, 6, 6]])
