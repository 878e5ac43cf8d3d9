"""Tiny random models with the layer layouts and file formats of popular ones, on real vLLM."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest

from tests.support.constraints import (
    PERSON,
    check_every_end_token_ends_a_grammar,
    check_whitespace_is_limited,
    force_tool,
    json_schema,
)
from tests.support.engines import ROOT, VLLM
from tests.support.server import HELLO, wait_until
from tests.support.tiers import (
    complete_greedily,
    disk_flags,
    explain_overlap,
    make_prompt,
    sum_tier_stat,
)
from tests.support.tiny_models import greedy, make_layout, make_mistral_format, set_end_tokens

pytestmark = pytest.mark.engine

SMALL_CACHE = ("--num-gpu-blocks-override", 200)


def serve(directory, *flags):
    small = ("--max-num-seqs", 4, "--max-model-len", 512, "--dyn-max-restarts", 0)
    mamba = ("--worker-extension-cls", "tests.support.vllm_cpu_mamba.Extension")
    return VLLM.serve(directory, *small, *mamba, *flags, env={"PYTHONPATH": ROOT})


def count_cached_tokens(server, prompt):
    """Return how many cached tokens the router expects, and how many vLLM finds."""
    response = server.complete(prompt, max_tokens=1)
    usage = response.json()["usage"]["prompt_tokens_details"]
    return int(response.headers["x-dyn-expected-cached-tokens"]), usage["cached_tokens"]


def wait_for_events(server, salt):
    """Wait for the KV events of all earlier requests, which arrive before those of a new prompt."""
    prompt = make_prompt(999, 66)
    complete_greedily(server, prompt, 1, cache_salt=salt)
    wait_until(lambda: explain_overlap(server, prompt, cache_salt=salt)["device"])


@pytest.mark.parametrize("layout", ["window", "mamba"])
def test_without_full_attention_the_router_predicts_what_vllm_reuses(tmp_path, layout):
    model, prompt = make_layout(tmp_path, layout), make_prompt(0, 330)
    with serve(tmp_path, *SMALL_CACHE, "--enable-prefix-caching") as server:
        assert server.workers()[0]["engine"]["cache_knowledge"] == "predicted"
        assert complete_greedily(server, prompt) == (greedy(model, prompt, 6), 0)
        assert count_cached_tokens(server, prompt) == (320, 320)
        assert count_cached_tokens(server, prompt + make_prompt(1, 70)) == (320, 320)
        assert count_cached_tokens(server, make_prompt(2, 330)) == (0, 0)
        assert "cannot be placed" not in server.log


class TestHybridModels:
    @pytest.fixture(scope="class", params=["full and window", "full and mamba"])
    @staticmethod
    def launch(request, tmp_path_factory):
        directory = tmp_path_factory.mktemp("model")
        model = make_layout(directory, request.param)
        set_end_tokens(directory, in_configs=[0, 2], in_tokenizer="<|endoftext|>")
        with serve(directory, *SMALL_CACHE, "--enable-prefix-caching") as server:
            yield server, model

    def test_the_router_counts_only_the_prefixes_that_vllm_can_resume(self, launch):
        server, model = launch
        first, second, third = (make_prompt(0, 200) + make_prompt(n, 130) for n in (1, 2, 3))
        output, _ = complete_greedily(server, first, 40)
        assert output[:6] == greedy(model, first, 6)
        counts = []
        for n, prompt in enumerate([first, first + output + [5] * 9, second, third]):
            wait_for_events(server, f"after {n}")
            counts.append(count_cached_tokens(server, prompt))
        assert [expected for expected, _ in counts] == [reused for _, reused in counts]
        assert (counts[0], counts[2], counts[3]) == ((320, 320), (0, 0), (192, 192))
        assert "cannot be placed" not in server.log

    def test_the_routers_count_stays_exact_while_prompts_are_evicted(self, launch):
        server, _ = launch
        # These prompts overflow the cache, so each evicts part of an earlier one.
        for n in range(10, 60):
            complete_greedily(server, make_prompt(n, 330), 1)
            if n % 5 == 0:
                wait_for_events(server, f"after {n}")
                earlier_prompt = make_prompt(max(10, n - n // 3), 330)
                expected, reused = count_cached_tokens(server, earlier_prompt)
                assert expected == reused
        assert "cannot be placed" not in server.log

    @pytest.mark.parametrize("backend", ["llguidance", "xgrammar"])
    def test_every_end_token_ends_a_grammar(self, launch, backend):
        server, _ = launch
        check_every_end_token_ends_a_grammar(server, backend, [0, 2])

    @pytest.mark.parametrize("backend", ["llguidance", "xgrammar"])
    def test_json_whitespace_is_limited(self, launch, backend):
        server, _ = launch
        check_whitespace_is_limited(server, backend)


@pytest.mark.parametrize("layout", ["window", "full and window"])
def test_sliding_window_models_load_offloaded_blocks(tmp_path, layout):
    directory = tmp_path / "model"
    model = make_layout(directory, layout)
    set_end_tokens(directory, in_configs=[0, 2], in_tokenizer="<|endoftext|>")
    prompts = [make_prompt(n, 200) for n in range(12)]
    expected = [greedy(model, prompt, 40) for prompt in prompts]
    flags = ("--num-gpu-blocks-override", 20, "--max-num-batched-tokens", 100)
    tiers = ("--dyn-kv-host-blocks", 48, *disk_flags(tmp_path / "kv"))
    with serve(directory, *flags, *tiers) as server:
        for prompt, output in zip(prompts, expected, strict=True):
            assert complete_greedily(server, prompt, 40) == (output, 0)
        wait_until(lambda: explain_overlap(server, prompts[0])["disk"] == 192)
        assert complete_greedily(server, prompts[0], 40) == (expected[0], 192)

        # More than vLLM's cache holds, so loads run beside other requests and their preemptions.
        with ThreadPoolExecutor(len(prompts)) as threads:
            again = list(threads.map(lambda prompt: complete_greedily(server, prompt, 40), prompts))
        assert [output for output, _ in again] == expected
        assert sum(cached for _, cached in again) >= 192 * len(prompts) // 2

        for prompt in prompts:  # clients that disconnect while their blocks are being loaded
            with server.unread_request("/v1/completions", prompt=prompt, max_tokens=200):
                pass
        assert [complete_greedily(server, prompt, 40)[0] for prompt in prompts] == expected
        server.wait_until_idle()
        assert sum_tier_stat(server, "host", "errors") == 0
        check_every_end_token_ends_a_grammar(server, "llguidance", [0, 2])


@pytest.mark.parametrize(
    ("packaged", "name", "vocab_size"),
    [
        ("tekken_240911.json", "tekken.json", 131072),
        ("mistral_instruct_tokenizer_240323.model.v3", "tokenizer.model.v3", 32768),
    ],
    ids=["tekken", "sentencepiece"],
)
def test_mistrals_own_format_gets_structured_output(tmp_path, packaged, name, vocab_size):
    tokenizer_file = f"{VLLM.call('find_mistral_tokenizers')}/{packaged}"
    directory = make_mistral_format(tmp_path, tokenizer_file, name, vocab_size)
    fields = {"temperature": 1, "seed": 1, "max_tokens": 300}
    with serve(directory, *SMALL_CACHE) as server:
        assert server.stages() == ("engine", "engine")
        (choice,) = server.chat(HELLO, **fields, **json_schema(PERSON)).json()["choices"]
        assert choice["finish_reason"] == "stop"
        jsonschema.validate(json.loads(choice["message"]["content"]), PERSON)

        tools = [{"type": "function", "function": {"name": "add", "parameters": PERSON}}]
        called = server.chat(HELLO, **fields, tools=tools, tool_choice=force_tool("add"))
        (call,) = called.json()["choices"][0]["message"]["tool_calls"]
        jsonschema.validate(json.loads(call["function"]["arguments"]), PERSON)

        ending = {"structured_outputs": {"regex": "[a-z]{3,}"}, "logit_bias": {2: 100}}
        (choice,) = server.chat(HELLO, **fields, **ending).json()["choices"]
        assert choice["finish_reason"] == "stop"
        assert re.fullmatch("[a-z]{3,}", choice["message"]["content"])
