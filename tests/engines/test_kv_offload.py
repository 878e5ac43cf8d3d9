"""KV offloading under every real engine, whose own cache holds little more than one prompt."""

import pytest

from tests.support.engines import ENGINES, SGLANG, VLLM
from tests.support.lora import build_lora_flags, make_adapter
from tests.support.server import wait_until
from tests.support.tiers import (
    complete_greedily,
    disk_flags,
    explain_overlap,
    make_prompt,
    sum_tier_stat,
)
from tests.support.tiny_models import FOR_ENGINES, greedy, make_tiny_model

pytestmark = pytest.mark.engine

CACHED = 160  # five blocks of 32 tokens
PROMPTS = [make_prompt(n, CACHED + 5) for n in range(5)]
HOST_TIER = ("--dyn-kv-host-size", "560KiB")  # 17 blocks of 32 KiB
SMALL_CACHE = {
    "transformers": ("--block-size", 32, "--num-blocks", 8, "--max-num-batched-tokens", 100),
    "vllm": (
        *("--num-gpu-blocks-override", 8, "--max-model-len", 224),
        *("--max-num-batched-tokens", 100, "--max-num-seqs", 4),
    ),
    "sglang": (
        *("--max-total-tokens", 256, "--page-size", 32),
        *("--hicache-io-backend", "direct", "--hicache-mem-layout", "layer_first"),
    ),
}


def serve(backend, model, *flags):
    return ENGINES[backend].serve(model, *SMALL_CACHE[backend], *flags)


@pytest.mark.parametrize("backend", SMALL_CACHE)
def test_prefixes_are_loaded_from_host_and_disk_and_after_a_restart(backend, tmp_path):
    model = tmp_path / "model"
    reference = make_tiny_model(model, **FOR_ENGINES)
    expected = [greedy(reference, prompt, 6) for prompt in PROMPTS]
    flags = (*HOST_TIER, *disk_flags(tmp_path / "kv"))
    with serve(backend, model, *flags) as server:
        for n, prompt in enumerate(PROMPTS):
            assert complete_greedily(server, prompt) == (expected[n], 0)
            wait_until(lambda: server.total("disk_blocks") == 5 * (n + 1))  # noqa: B023

        wait_until(lambda: explain_overlap(server, PROMPTS[2])["host"] == CACHED)
        assert complete_greedily(server, PROMPTS[2]) == (expected[2], CACHED)
        wait_until(lambda: sum_tier_stat(server, "host", "loaded_blocks") == 5)
        assert sum_tier_stat(server, "disk", "loaded_blocks") == 0

        assert explain_overlap(server, PROMPTS[0])["disk"] == CACHED
        assert complete_greedily(server, PROMPTS[0]) == (expected[0], CACHED)
        wait_until(lambda: sum_tier_stat(server, "disk", "loaded_blocks") == 5)

        assert complete_greedily(server, PROMPTS[1], cache_salt="other") == (expected[1], 0)
        wait_until(lambda: server.total("disk_blocks") == 30)
        assert server.stop() == 0
    with serve(backend, model, *flags) as server:
        assert explain_overlap(server, PROMPTS[1], cache_salt="other")["disk"] == CACHED
        assert complete_greedily(server, PROMPTS[1], cache_salt="other") == (expected[1], CACHED)
        assert complete_greedily(server, PROMPTS[3]) == (expected[3], CACHED)
        assert complete_greedily(server, PROMPTS[4], prompt_logprobs=0) == (expected[4], 0)


@pytest.mark.parametrize("backend", ["transformers", "vllm"])
def test_a_worker_pulls_the_prefix_that_another_has(backend, tmp_path):
    prompt = make_prompt(0, 610)
    reference = make_tiny_model(tmp_path, **FOR_ENGINES | {"max_position_embeddings": 1024})
    expected, second = greedy(reference, prompt, 6), {"dyn": {"worker": "worker-1"}}
    flags = ("--dyn-workers", 2, "--dyn-kv-host-size", "8MiB", "--block-size", 32)
    with ENGINES[backend].serve(tmp_path, *flags) as server:
        assert complete_greedily(server, prompt, dyn={"worker": "worker-0"}) == (expected, 0)
        wait_until(lambda: explain_overlap(server, prompt, **second).get("peer") == 608)
        assert complete_greedily(server, prompt, **second) == (expected, 608)


@pytest.mark.parametrize(
    ("engine", "harmless_flag", "fp8"),
    [(VLLM, "--max-num-seqs", "fp8"), (SGLANG, "--max-total-tokens", "fp8_e4m3")],
    ids=["vllm", "sglang"],
)
def test_only_settings_that_change_the_kv_change_the_cache_identity(
    model, tmp_path, engine, harmless_flag, fp8
):
    def describe(*flags):
        return str(engine.call("describe_cache_identity", model, tmp_path, flags))

    adapter = make_adapter(tmp_path / "adapter", model)
    lora_flags = build_lora_flags(engine, adapter)
    identities = [describe(), describe("--kv-cache-dtype", fp8), describe(*lora_flags)]
    (adapter / "adapter_model.safetensors").write_bytes(b"retrained")
    assert len({*identities, describe(*lora_flags)}) == 4
    assert describe(harmless_flag, "3") == identities[0]


@pytest.mark.parametrize(
    ("engine", "flag", "value"),
    [(VLLM, "--kv-offloading-size", "1"), (SGLANG, "--hicache-storage-backend", "file")],
    ids=["vllm", "sglang"],
)
def test_the_engines_own_offloading_conflicts_with_dyns(model, tmp_path, engine, flag, value):
    error = engine.call("describe_cache_identity", model, tmp_path, [flag, value])
    assert f"cannot offload this KV cache: {flag}" in error
