"""Adapters and weights that change under a real engine, which has KV offloading and is unloaded.

Without versions in the cache's identity, vLLM loads stale KV here and gives other tokens.
"""

import json

import pytest

from tests.support.engines import ENGINES
from tests.support.lora import make_adapter, merge_adapter
from tests.support.tiers import complete_greedily, disk_flags, make_prompt
from tests.support.tiny_models import FOR_ENGINES, greedy, make_tiny_model

pytestmark = pytest.mark.engine

PROMPT, CACHED = make_prompt(0, 200), 192
LORA = ("--enable-lora", "--max-lora-rank", 8)
FLAGS = {
    "transformers": ("--block-size", 32),
    "vllm": LORA,
    "sglang": (
        *(*LORA, "--lora-target-modules", "o_proj", "--lora-backend", "torch_native"),
        *("--hicache-io-backend", "direct", "--hicache-mem-layout", "layer_first"),
        *("--page-size", 32),
    ),
}


def serve(backend, model, *flags):
    return ENGINES[backend].serve(model, *FLAGS[backend], *flags)


def test_an_adapter_that_the_engine_rejects_at_a_wake_costs_only_itself(tmp_path):
    make_tiny_model(tmp_path, **FOR_ENGINES)
    config = make_adapter(tmp_path / "adapter", tmp_path) / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"use_dora": True}))
    with serve("transformers", tmp_path, "--dyn-workers", "0..1") as server:
        assert server.command("load-lora", "odd", config.parent).returncode == 0
        assert server.complete(PROMPT, max_tokens=1).is_success
        assert "The LoRA adapter odd is unloaded" in server.log
        assert server.complete(PROMPT, model="odd").status_code == 404


@pytest.mark.parametrize("backend", ["transformers", "vllm", "sglang"])
def test_every_version_gives_its_own_tokens_and_keeps_its_own_cache(backend, tmp_path):
    def run(*command):
        result = server.command(*command)
        assert result.returncode == 0, result.stderr

    def check(reference, **fields):
        expected = greedy(reference, PROMPT, 6)
        assert complete_greedily(server, PROMPT, **fields) == (expected, 0)
        assert complete_greedily(server, PROMPT, **fields) == (expected, CACHED)
        return tuple(expected)

    first, second = (make_tiny_model(tmp_path / str(n), seed=n, **FOR_ENGINES) for n in (0, 1))
    tiers = ("--dyn-kv-host-size", "8MiB", *disk_flags(tmp_path / "kv"))
    with serve(backend, tmp_path / "0", "--dyn-workers", "0..1", *tiers) as server:
        outputs = {check(first)}
        for seed in (0, 1):  # The second adapter has the first one's name and path.
            adapter = make_adapter(tmp_path / "adapter", tmp_path / "0", seed)
            run("load-lora", "odd", adapter)
            outputs.add(check(merge_adapter(first, adapter), model="odd"))
        run("update-weights", tmp_path / "1")
        outputs |= {check(second), check(merge_adapter(second, adapter), model="odd")}
        assert len(outputs) == 5

        run("unload")
        assert not server.workers()
        assert complete_greedily(server, PROMPT) == (greedy(second, PROMPT, 6), CACHED)
        expected = greedy(merge_adapter(second, adapter), PROMPT, 6)
        assert complete_greedily(server, PROMPT, model="odd")[0] == expected
        run("unload-lora", "odd")
        assert server.complete(PROMPT, model="odd").status_code == 404
