"""The newest and the previous release of each engine, with the flags of published launch commands.

Each release is launched once, on a tiny model, with settings that use every module of its adapter.
"""

import json
from types import SimpleNamespace

import pytest
import torch

from tests.support.chats import WEATHER, say
from tests.support.constraints import (
    check_every_end_token_ends_a_grammar,
    check_whitespace_is_limited,
)
from tests.support.engines import PREVIOUS_SGLANG, PREVIOUS_VLLM, ROOT, SGLANG, VLLM
from tests.support.server import HELLO, wait_until
from tests.support.tiers import (
    complete_greedily,
    disk_flags,
    explain_overlap,
    make_prompt,
    sum_tier_stat,
)
from tests.support.tiny_models import FOR_ENGINES, greedy, make_tiny_model, set_end_tokens

pytestmark = pytest.mark.engine

PLUGIN = ROOT / "tests/support/vllm_parser_plugin.py"
PROCESSOR_FLAGS = (
    *("--dyn-backend-preprocessor", "--dyn-backend-postprocessor"),
    *("--chat-template", "{% for m in messages %}{{ m.content | tojson }}{% endfor %}"),
    *("--chat-template-content-format", "openai"),
)
PROMPTS = [make_prompt(n, 165) for n in range(6)]


class ReleaseTests:
    """The tests for every release. A subclass provides the `launch` fixture."""

    @pytest.fixture
    def server(self, launch):
        return launch.server

    def test_the_release_is_one_that_dyn_supports(self, server, launch):
        assert server.workers()[0]["engine"]["version"].startswith(launch.version)
        assert "is made for version" not in server.log

    def test_an_evicted_prompt_is_loaded_again(self, server, launch):
        for n, prompt in enumerate(PROMPTS, 1):
            assert complete_greedily(server, prompt) == (greedy(launch.model, prompt, 6), 0)
            wait_until(lambda: sum_tier_stat(server, "disk", "saved_blocks") >= 5 * n)  # noqa: B023
        wait_until(lambda: explain_overlap(server, PROMPTS[-1])["device"] == 160)
        assert complete_greedily(server, PROMPTS[0]) == (greedy(launch.model, PROMPTS[0], 6), 160)

    def test_the_chat_template_gets_content_as_parts(self, server):
        tokens = server.http.post("/tokenize", json={"messages": HELLO}).json()
        rendered = server.http.post("/detokenize", json=tokens).json()["prompt"]
        assert json.loads(rendered) == [{"type": "text", "text": "Hello!"}]

    def test_the_engines_flag_limits_json_whitespace(self, server, launch):
        check_whitespace_is_limited(server, launch.grammar_backend, longest=launch.max_whitespace)

    def test_every_end_token_ends_a_grammar(self, server, launch):
        check_every_end_token_ends_a_grammar(server, launch.grammar_backend, [0, 2])


class TestVllm(ReleaseTests):
    @pytest.fixture(
        scope="class",
        params=[(VLLM, "0.36", "llguidance"), (PREVIOUS_VLLM, "0.35", "xgrammar")],
        ids=["newest", "previous"],
    )
    @staticmethod
    def launch(request, tmp_path_factory):
        engine, version, grammar_backend = request.param
        directory = tmp_path_factory.mktemp("model")
        model = make_tiny_model(directory, **FOR_ENGINES)
        set_end_tokens(directory, in_configs=[0, 2], in_tokenizer="<|endoftext|>")
        with engine.serve(
            *(directory, *PROCESSOR_FLAGS, "--enable-log-requests", "--api-server-count", 2),
            *("--reasoning-parser-plugin", PLUGIN, "--reasoning-parser", "until_filename"),
            *("--max-logprobs", 40, "--logprobs-mode", "raw_logits"),
            *("--structured-outputs-config.disable_any_whitespace", "true"),
            *("--structured-outputs-config.backend", grammar_backend.removeprefix("ll")),
            *("--num-gpu-blocks-override", 12, "--max-model-len", 256, "--max-num-seqs", 4),
            *("--dyn-kv-host-blocks", 12, *disk_flags(tmp_path_factory.mktemp("kv"))),
        ) as server:
            yield SimpleNamespace(
                server=server,
                model=model,
                version=version,
                grammar_backend=grammar_backend,
                max_whitespace=1 if grammar_backend == "xgrammar" else 0,
            )

    def test_a_finished_request_is_not_logged_as_aborted(self, server):
        log_length = len(server.log)
        for _ in range(3):  # the later requests give the first one's log lines time to arrive
            complete_greedily(server, [5, 6, 7])
        assert "aborted" not in server.log[log_length:].lower()

    def test_raw_logits_equal_those_of_transformers(self, server, launch):
        (choice,) = server.complete([5, 6, 7], max_tokens=1, logprobs=40).json()["choices"]
        values = sorted(choice["logprobs"]["top_logprobs"][0].values(), reverse=True)
        logits = launch.model(torch.tensor([[5, 6, 7]])).logits[0, -1]
        assert values[:40] == pytest.approx(logits.topk(40).values.tolist(), abs=1e-3)

    def test_the_plugins_reasoning_parser_is_used(self, server):
        (choice,) = server.chat(max_tokens=2, logit_bias={"1000": 100}).json()["choices"]
        assert choice["message"]["reasoning"]
        assert choice["message"]["content"] is None


class TestSglang(ReleaseTests):
    @pytest.fixture(
        scope="class",
        params=[(SGLANG, "1.0", "xgrammar"), (PREVIOUS_SGLANG, "0.5.23", "llguidance")],
        ids=["newest", "previous"],
    )
    @staticmethod
    def launch(request, tmp_path_factory):
        engine, version, grammar_backend = request.param
        directory = tmp_path_factory.mktemp("model")
        model = make_tiny_model(directory, **FOR_ENGINES)
        set_end_tokens(directory, in_configs=0, in_tokenizer="<|im_end|>")
        with engine.serve(
            *(directory, *PROCESSOR_FLAGS, "--tool-call-parser", "qwen25"),
            *("--dyn-grammar-backend", grammar_backend, "--constrained-json-max-whitespace-cnt", 3),
            *("--nccl-port", 1, "--enable-metrics"),
            *("--allow-auto-truncate", "--context-length", 190),
            *("--dyn-kv-host-size", "16MiB", *disk_flags(tmp_path_factory.mktemp("kv"))),
            *("--max-total-tokens", 256, "--page-size", 32),
            *("--hicache-io-backend", "direct", "--hicache-mem-layout", "layer_first"),
        ) as server:
            yield SimpleNamespace(
                server=server,
                model=model,
                version=version,
                grammar_backend=grammar_backend,
                max_whitespace=3,
                metrics_at_start=server.http.get("/metrics").text.splitlines(),
            )

    def test_one_warm_up_request_ran_before_the_server_was_ready(self, launch):
        name = "sglang:num_requests_total{"
        (line,) = (line for line in launch.metrics_at_start if line.startswith(name))
        assert float(line.split()[-1]) == 1

    def test_the_engines_tool_call_parser_accepts_tools(self, server):
        assert server.chat([say("user", "Hi")], tools=[WEATHER], max_tokens=3).is_success

    def test_a_chat_without_max_tokens_runs_past_sglangs_default_of_128(self, server):
        response = server.chat(temperature=0, ignore_eos=True)
        assert response.json()["usage"]["completion_tokens"] > 135

    def test_a_sequence_can_fill_the_reported_context(self, server):
        context_length = server.workers()[0]["engine"]["context_length"]
        token_ids, _ = complete_greedily(server, make_prompt(9, context_length - 9), 9)
        assert len(token_ids) == 9

    def test_a_long_prompt_is_truncated_to_what_sglang_accepts(self, server):
        context_length = server.workers()[0]["engine"]["context_length"]
        response = server.complete(make_prompt(8, 700), max_tokens=1)
        assert response.is_success, response.text
        assert context_length - 7 <= response.json()["usage"]["prompt_tokens"] < context_length

    def test_a_seed_is_rejected_before_sglang_1_0(self, server, launch):
        response = server.complete("a", seed=1, max_tokens=1)
        assert response.status_code == (400 if launch.version == "0.5.23" else 200)
