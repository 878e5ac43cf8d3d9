"""KV offloading on the TensorRT-LLM stand-in, which crashes if a loaded value is wrong."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.server import Server
from tests.support.tiers import (
    complete_greedily,
    disk_flags,
    explain_overlap,
    make_prompt,
    sum_tier_stat,
    wait_for_tier_stat,
)
from tests.support.trtllm import TRTLLM_ENV

pytestmark = pytest.mark.slow

PROMPTS = [make_prompt(n, 200) for n in range(4)]  # each of six full blocks
FLAGS = (
    *("--backend", "trtllm", "--tp_size", 2, "--pp_size", 2, "--dyn-kv-host-blocks", 14),
    *("--set", "kv_cache_config.max_tokens=256"),
    *("--enable_chunked_prefill", "--max_num_tokens", 50),
)


def test_ranks_of_unequal_size_reload_whole_and_partial_prefixes_also_after_a_restart(
    model, tmp_path
):
    with Server(model, *FLAGS, *disk_flags(tmp_path), env=TRTLLM_ENV) as server:
        outputs = []
        for n, prompt in enumerate(PROMPTS, 1):
            outputs.append(complete_greedily(server.ready(), prompt)[0])
            wait_for_tier_stat(server, "disk", "saved_blocks", 6 * n)
        # Two stages of three and two layers, twice over, with 8 bytes for each K and V.
        assert sum_tier_stat(server, "disk", "saved_bytes") == 24 * (3 + 2) * 2 * 32 * 16
        assert complete_greedily(server, PROMPTS[2]) == (outputs[2], 192)
        assert sum_tier_stat(server, "disk", "loaded_blocks") == 0
        assert complete_greedily(server, PROMPTS[0][:45])[1] == 32
        # The engine now has 45 tokens of it, which end inside the second block.
        assert complete_greedily(server, PROMPTS[0]) == (outputs[0], 192)
        assert complete_greedily(server, PROMPTS[1], cache_salt="other") == (outputs[1], 0)
    with Server(model, *FLAGS, *disk_flags(tmp_path), env=TRTLLM_ENV) as server:
        assert explain_overlap(server.ready(), PROMPTS[1])["disk"] == 192
        with ThreadPoolExecutor(4) as threads:
            again = list(threads.map(lambda prompt: complete_greedily(server, prompt), PROMPTS))
        assert [tokens for tokens, _ in again] == outputs
        assert max(cached for _, cached in again) == 192
        assert server.stop() == 0
