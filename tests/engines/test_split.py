"""The prefill/decode split on every real engine and over every data path, against transformers."""

import os
import re
import signal

import pytest

from tests.support.engines import MOONCAKE, NIXL, NIXL_ENV, SGLANG, TRANSFORMERS, VLLM
from tests.support.lora import make_adapter, merge_adapter
from tests.support.server import wait_until
from tests.support.tiers import complete_greedily, disk_flags, make_prompt, sum_tier_stat
from tests.support.tiny_models import FOR_ENGINES, greedy, make_tiny_model

pytestmark = pytest.mark.engine

PROMPTS = [make_prompt(n, 165) for n in range(4)]  # five full blocks of 32 tokens
SPLIT = ("--dyn-prefill-workers", 1, "--dyn-min-split-tokens", 64)
HOST_TIER = ("--dyn-kv-host-size", "8MiB")


def count_pulls(server):
    return sum_tier_stat(server, "host", "pulled_blocks") // 5


def count_nixl_transfers(server):
    samples = re.findall(
        r"vllm:nixl_xfer_time_seconds_count\S+ (\S+)", server.http.get("/metrics").text
    )
    return sum(map(float, samples))


def count_splits(server):
    return server.model()["splits"]["split"]  # SGLang's decode worker cannot compute a prompt.


DATA_PATHS = {
    "transformers": (
        lambda model: TRANSFORMERS.serve(model, "--block-size", 32, *SPLIT),
        count_pulls,
    ),
    "vllm": (lambda model: VLLM.serve(model, *SPLIT, *HOST_TIER), count_pulls),
    "vllm-nixl": (
        lambda model: VLLM.serve(model, *SPLIT, *NIXL, *HOST_TIER, env=NIXL_ENV),
        count_nixl_transfers,
    ),
    "sglang": (lambda model: SGLANG.serve(model, *SPLIT, *MOONCAKE), count_splits),
}


@pytest.mark.parametrize("data_path", DATA_PATHS)
def test_split_requests_have_the_references_tokens_even_after_a_kill(data_path, tmp_path):
    reference = make_tiny_model(tmp_path, **FOR_ENGINES)
    expected = [greedy(reference, prompt, 6) for prompt in PROMPTS]
    serve, count_transfers = DATA_PATHS[data_path]
    with serve(tmp_path) as server:
        assert complete_greedily(server, PROMPTS[0]) == (expected[0], 0)
        wait_until(lambda: count_transfers(server) == 1)
        assert complete_greedily(server, PROMPTS[0][:20])[0] == greedy(
            reference, PROMPTS[0][:20], 6
        )

        fields = {"n": 2, "seed": 1, "logprobs": 1, "structured_outputs": {"regex": "[a-f]{9}"}}
        for choice in server.complete(PROMPTS[1], **fields).json()["choices"]:
            assert re.fullmatch("[a-f]{9}", choice["text"])
            assert "".join(choice["logprobs"]["tokens"]).startswith(choice["text"])
        assert server.model()["splits"]["failed"] == 0

        (prefill,) = (worker for worker in server.workers() if worker["role"] == "prefill")
        os.kill(prefill["pid"], signal.SIGKILL)
        assert complete_greedily(server, PROMPTS[2])[0] == expected[2]
        wait_until(lambda: any(worker["restarts"] for worker in server.workers()))
        server.wait_until_all_ready()
        transfers = count_transfers(server)
        assert complete_greedily(server, PROMPTS[3]) == (expected[3], 0)
        wait_until(lambda: count_transfers(server) == transfers + 1)
        wait_until(lambda: sum_tier_stat(server, "host", "held_blocks") == 0)


def test_vllm_splits_with_an_adapter_a_grammar_and_a_disk_tier(tmp_path):
    model = tmp_path / "model"
    reference = make_tiny_model(model, **FOR_ENGINES)
    adapter = make_adapter(tmp_path / "adapter", model)
    adapted = merge_adapter(reference, adapter)
    flags = ("--enable-lora", "--dyn-kv-host-size", "24MiB")
    with VLLM.serve(model, *SPLIT, *flags, *disk_flags(tmp_path / "kv")) as server:
        assert server.command("load-lora", "odd", adapter).returncode == 0
        assert complete_greedily(server, PROMPTS[0], model="odd") == (
            greedy(adapted, PROMPTS[0], 6),
            0,
        )
        fields = {"model": "odd", "structured_outputs": {"regex": "[a-f]{9}"}}
        (choice,) = server.complete(PROMPTS[1], **fields).json()["choices"]
        assert re.fullmatch("[a-f]{9}", choice["text"])
        assert count_splits(server) == 2
        wait_until(lambda: sum_tier_stat(server, "disk", "saved_blocks") >= 10)


def test_sglangs_decode_worker_says_what_it_cannot_do_and_wakes_its_prefill_worker(tmp_path):
    reference = make_tiny_model(tmp_path, **FOR_ENGINES)
    flags = ("--dyn-prefill-workers", "0..1", "--reasoning-parser", "deepseek-r1")
    with SGLANG.serve(tmp_path, *flags, *MOONCAKE) as server:
        assert (server.health(), server.model()["state"]) == (200, "asleep")
        assert complete_greedily(server, PROMPTS[0])[0] == greedy(reference, PROMPTS[0], 6)
        assert server.chat(thinking_token_budget=3, max_tokens=12).is_success
        assert server.model()["splits"]["failed"] == 0
        response = server.chat(thinking_token_budget=3, structured_outputs={"regex": "[a-f]{4}"})
        assert response.status_code == 400
        assert "cannot combine a thinking budget" in response.text
