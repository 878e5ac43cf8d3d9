"""The newest and the previous release of each engine, with the flags of published launch lines.

Each test starts one engine on a tiny model, and goes through every module of its adapter.
"""

import json
from pathlib import Path

import pytest
import torch

from tests.support.chats import TOOL_TEMPLATE, WEATHER, say
from tests.support.constraints import (
    check_every_end_token_ends_a_grammar,
    check_white_space_is_bounded,
)
from tests.support.engines import PREVIOUS_SGLANG, PREVIOUS_VLLM, QUICK_START, SGLANG, VLLM
from tests.support.models import card_of
from tests.support.server import HELLO, wait_until
from tests.support.tiers import ask, counted, disk_flags, overlap, prompt_of
from tests.support.tiny_models import FOR_ENGINES, greedy, make_tiny_model, set_end_tokens

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1500)]

PLUGIN = Path(__file__).parents[1] / "support/vllm_parser_plugin.py"
ENGINE_STAGES = ("--dyn-backend-preprocessor", "--dyn-backend-postprocessor")
SHOWS_CONTENT = "{% for m in messages %}{{ m.content | tojson }}{% endfor %}"
PROMPTS = [prompt_of(n, 165) for n in range(6)]


def check_content_arrives_as_parts(server):
    tokens = server.http.post("/tokenize", json={"messages": HELLO}).json()
    shown = server.http.post("/detokenize", json=tokens).json()["prompt"]
    assert json.loads(shown) == [{"type": "text", "text": "Hello!"}]


def check_evicted_prompts_come_back(server, model):
    for n, prompt in enumerate(PROMPTS, 1):
        assert ask(server, prompt) == (greedy(model, prompt, 6), 0)
        wait_until(lambda: counted(server, "disk", "saved_blocks") >= 5 * n)  # noqa: B023
    wait_until(lambda: overlap(server, PROMPTS[-1])["device"] == 160)
    assert ask(server, PROMPTS[0]) == (greedy(model, PROMPTS[0], 6), 160)


@pytest.mark.engine
@pytest.mark.parametrize(
    ("engine", "version", "backend"),
    [(VLLM, "0.36", "llguidance"), (PREVIOUS_VLLM, "0.35", "xgrammar")],
    ids=["newest", "previous"],
)
def test_vllm(engine, version, backend, tmp_path):
    model = make_tiny_model(folder := tmp_path / "model", **FOR_ENGINES)
    set_end_tokens(folder, in_configs=[0, 2], in_tokenizer="<|endoftext|>")
    with engine.serve(
        *(folder, *ENGINE_STAGES, "--chat-template", SHOWS_CONTENT, "--enable-log-requests"),
        *("--chat-template-content-format", "openai", "--api-server-count", 2),
        *("--reasoning-parser-plugin", PLUGIN, "--reasoning-parser", "until_filename"),
        *("--max-logprobs", 40, "--logprobs-mode", "raw_logits"),
        *("--structured-outputs-config.disable_any_whitespace", "true"),
        *("--structured-outputs-config.backend", backend.removeprefix("ll")),
        *("--num-gpu-blocks-override", 12, "--max-model-len", 256, "--max-num-seqs", 4),
        *("--dyn-kv-host-blocks", 12, *disk_flags(tmp_path / "kv")),
        env=QUICK_START,
    ) as server:
        assert server.ready().workers()[0]["engine"]["version"].startswith(version)
        assert "is made for version" not in server.log
        check_evicted_prompts_come_back(server, model)
        assert "aborted" not in server.log.lower()
        check_content_arrives_as_parts(server)

        (choice,) = server.complete([5, 6, 7], max_tokens=1, logprobs=40).json()["choices"]
        values = sorted(choice["logprobs"]["top_logprobs"][0].values(), reverse=True)
        logits = model(torch.tensor([[5, 6, 7]])).logits[0, -1]
        assert values[:40] == pytest.approx(logits.topk(40).values.tolist(), abs=1e-3)

        (choice,) = server.chat(max_tokens=2, logit_bias={"1000": 100}).json()["choices"]
        assert (bool(choice["message"]["reasoning"]), choice["message"]["content"]) == (True, None)

        check_white_space_is_bounded(server, backend, longest=int(backend == "xgrammar"))
        check_every_end_token_ends_a_grammar(server, backend, [0, 2])


@pytest.mark.engine
@pytest.mark.parametrize(
    ("engine", "version", "backend"),
    [(SGLANG, "1.0", "xgrammar"), (PREVIOUS_SGLANG, "0.5.23", "llguidance")],
    ids=["newest", "previous"],
)
def test_sglang(engine, version, backend, tmp_path):
    model = make_tiny_model(folder := tmp_path / "model", **FOR_ENGINES)
    set_end_tokens(folder, in_configs=0, in_tokenizer="<|im_end|>")
    with engine.serve(
        *(folder, *ENGINE_STAGES, "--chat-template", SHOWS_CONTENT, "--tool-call-parser", "qwen25"),
        *("--chat-template-content-format", "openai", "--dyn-grammar-backend", backend),
        *("--constrained-json-max-whitespace-cnt", 3, "--nccl-port", 1, "--enable-metrics"),
        *("--allow-auto-truncate", "--context-length", 190, *disk_flags(tmp_path / "kv")),
        *("--dyn-kv-host-size", "16MiB", "--max-total-tokens", 256, "--page-size", 32),
        *("--hicache-io-backend", "direct", "--hicache-mem-layout", "layer_first"),
    ) as server:
        assert server.ready().workers()[0]["engine"]["version"].startswith(version)
        assert "is made for version" not in server.log
        metrics = server.http.get("/metrics").text.splitlines()
        (warm_up,) = (line for line in metrics if line.startswith("sglang:num_requests_total{"))
        assert float(warm_up.split()[-1]) == 1

        check_evicted_prompts_come_back(server, model)
        check_content_arrives_as_parts(server)
        check_white_space_is_bounded(server, backend, longest=3)
        check_every_end_token_ends_a_grammar(server, backend, [0, 2])
        assert server.chat([say("user", "Hi")], tools=[WEATHER], max_tokens=3).is_success

        longest = server.workers()[0]["engine"]["context_length"]
        assert len(ask(server, prompt_of(9, longest - 9), 9)[0]) == 9
        truncated = server.complete(prompt_of(8, 700), max_tokens=1).json()["usage"]
        assert longest - 7 <= truncated["prompt_tokens"] < longest
        seeded = server.complete("a", seed=1, max_tokens=1)
        assert seeded.status_code == (400 if engine is PREVIOUS_SGLANG else 200)


def test_vllm_parser_plugins_and_device_flags(model, tmp_path):
    """Without starting the engine."""
    (broken := tmp_path / "broken.py").write_text("import no_such_module")
    card = card_of(model, chat_template=TOOL_TEMPLATE)
    reply = 'Hmm<filename>[[{"name": "get_weather", "arguments": {"city": "Oslo"}}]]'
    parsed, refusal, probes = VLLM.evaluate(
        f"""
import msgspec
from msgspec.structs import replace
from dyn_cli.api import *
from dyn_cli.backends.vllm import BACKEND
from dyn_cli.core.deltas import join_calls, join_deltas

card = replace({card!r}, tool_parser="in_brackets", reasoning_parser="until_filename")
try:
    BACKEND.postprocessor(replace(card, parser_plugins={{"--tool-parser-plugin": "{broken}"}}))
except ConfigError as error:
    refusal = str(error)
plugins = dict.fromkeys(["--tool-parser-plugin", "--reasoning-parser-plugin"], "{PLUGIN}")
postprocessor = BACKEND.postprocessor(replace(card, parser_plugins=plugins))
chat = ChatContext(tools=[{WEATHER!r}])
request = Request(id="r", token_ids=[5], sampling=Sampling(max_tokens=99), chat=chat)
request = replace(request, decoding=Decoding(skip_special_tokens=False))
token_ids = default_preprocessor(card).encode(Text({reply!r})).token_ids
delta = join_deltas([postprocessor.begin(request).push(token_ids, "length")])
(call,) = join_calls(delta.tool_calls)
flags = [], ["--device-ids", "2,0", "--gpu-memory-utilization", "0.4"]
probes = [(p.devices, p.gpu_memory_fraction) for p in (BACKEND.probe(f, 4) for f in flags)]
print(json.dumps([[delta.reasoning, call.name, json.loads(call.arguments)], refusal, probes]))
""",
        with_dyn=True,
    )
    assert parsed == ["Hmm", "get_weather", {"city": "Oslo"}]
    assert refusal.startswith("--tool-parser-plugin: importing")
    assert "No module named 'no_such_module'" in refusal
    assert probes == [[[], 1], [[2, 0], 0.4]]


def test_the_previous_sglangs_spelling_of_attention_dp_and_its_device_flags():
    probes = PREVIOUS_SGLANG.evaluate(
        """
from dyn_cli.backends.sglang import BACKEND

lines = "--tp-size 4 --dp-size 4 --enable-dp-attention", "--tp-size 2 --base-gpu-id 3"
probes = [BACKEND.probe(line.split(), 8) for line in (*lines, "--mem-fraction-static 0.4")]
print(json.dumps([(p.gpus_per_worker, p.devices, p.gpu_memory_fraction) for p in probes]))
""",
        with_dyn=True,
    )
    assert probes == [[4, [], 1], [2, [3, 4, 5, 6], 1], [1, [], None]]
