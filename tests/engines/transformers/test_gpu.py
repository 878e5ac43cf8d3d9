"""The transformers backend on a GPU, with random weights. Set `DYN_TEST_GPUS` to run these."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.server import Server, wait_until
from tests.support.tiers import complete_greedily, disk_flags, make_prompt, sum_tier_stat
from tests.support.tiny_models import greedy, make_tiny_model

pytestmark = [
    pytest.mark.engine,
    pytest.mark.skipif(not os.environ.get("DYN_TEST_GPUS"), reason="set DYN_TEST_GPUS=0"),
]

PROMPTS = [make_prompt(n, 165) for n in range(24)]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tiny")
    return directory, make_tiny_model(directory, vocab_size=49152)


def serve(directory, *flags):
    return Server(directory, "--backend", "transformers", "--device", "cuda", *flags)


def test_kv_offload_under_load_changes_no_output(tiny, tmp_path):
    directory, model = tiny
    expected = [greedy(model, prompt, 20) for prompt in PROMPTS]
    flags = ("--num-blocks", 40, "--dyn-kv-host-blocks", 120, *disk_flags(tmp_path))

    def ask_all():
        with ThreadPoolExecutor(6) as clients:
            responses = list(
                clients.map(lambda prompt: complete_greedily(server, prompt, 20), PROMPTS)
            )
        assert [tokens for tokens, _ in responses] == expected
        return sum(cached for _, cached in responses)

    with serve(directory, *flags) as server:
        server.ready()
        assert ask_all() == 0
        wait_until(lambda: ask_all() and sum_tier_stat(server, "disk", "loaded_blocks"))
        assert sum_tier_stat(server, "host", "loaded_blocks")
        assert server.stop() == 0
    with serve(directory, *flags) as server:
        server.ready()
        assert ask_all()


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_sampling_and_grammars_work_in_half_precision(tiny, dtype):
    fields = {"temperature": 1.2, "top_p": 0.9, "top_k": 50, "min_p": 0.01, "logprobs": 2}
    fields |= {"repetition_penalty": 1.1, "frequency_penalty": 0.3, "logit_bias": {"7": 1}}
    with serve(tiny[0], "--dtype", dtype) as server:
        server.ready()
        first, again, other = (
            complete_greedily(server, [5, 6], seed=n, **fields)[0] for n in (1, 1, 2)
        )
        assert first == again != other
        response = server.complete("Pick:", structured_outputs={"choice": ["left", "right"]})
        assert response.json()["choices"][0]["text"] in ("left", "right")
