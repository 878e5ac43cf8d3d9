"""What holds for every real engine. One set of engines runs at a time."""

import json

import psutil
import pytest

from tests.support.adapters import make_adapter
from tests.support.chats import PONDERING_TEMPLATE, WEATHER, say
from tests.support.constraints import (
    NEEDS_LLGUIDANCE,
    THINKING_OFF,
    check_shapes,
    check_thinking,
    check_white_space_is_bounded,
    json_schema,
)
from tests.support.data import data_file
from tests.support.engines import QUICK_START, SGLANG, VLLM, engine_core, loopback_only
from tests.support.models import model_dir, model_without_tokenizer_json
from tests.support.server import HELLO, Server, is_running, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1500)]
every_engine = pytest.mark.parametrize("engine", [VLLM, SGLANG], ids=lambda engine: engine.name)

CONTEXT = {"vllm": ("--max-model-len", 1024), "sglang": ("--context-length", 1024)}
STAGE_FLAGS = {"dyn": "--no-dyn-backend-{}", "engine": "--dyn-backend-{}"}
GRAMMARS = {"dyn": "llguidance", "engine": "xgrammar"}
TEMPLATE = PONDERING_TEMPLATE.replace("enable_thinking is false", "shut")
PLAIN = {"chat_template_kwargs": {"enable_thinking": False}}
CHATS = [
    {"messages": [say("user", "Weather in Oslo?")], "chat_template_kwargs": {"ponder": True}},
    {"messages": [say("system", "Be brief. 雪"), *HELLO], **PLAIN},
    {"messages": HELLO, "tools": [WEATHER], **PLAIN},
    {"messages": HELLO, "min_tokens": 5, "logit_bias": {"2": 100}, **PLAIN},
]
TEXTS = [
    {"prompt": "1, 2, 3,", "stop": [", 7"]},
    {"prompt": "1, 2, 3,", "stop_token_ids": [38], "ignore_eos": True},
    {"prompt": "雪 雪 雪 雪"},
    {"prompt": "la la la", "frequency_penalty": 1, "presence_penalty": 1},
]


def adapter_flags(engine, folder):
    given = f"odd={make_adapter(folder)}"
    return {
        "vllm": ("--enable-lora", "--lora-modules", given),
        "sglang": ("--lora-backend", "torch_native", "--lora-paths", given),
    }[engine.name]


def answers(server):
    greedy = {"temperature": 0, "max_tokens": 15, "return_token_ids": True}
    bodies = [server.chat(**greedy | body).json() for body in CHATS]
    bodies += [server.complete(**greedy | body).json() for body in TEXTS]
    thinker = bodies[0]["choices"][0]["message"]
    for name in ("reasoning", "reasoning_content"):  # dyn drops the newlines that frame it
        thinker[name] = thinker[name].strip()
    return [(body["choices"], body["usage"]["prompt_tokens"]) for body in bodies]


def scores(server):
    fields = {"temperature": 0.5, "top_k": 1, "max_tokens": 3, "logprobs": 2, "prompt_logprobs": 1}
    (choice,) = server.complete("The capital of France", **fields).json()["choices"]
    flat = {
        ("answer", n, token): value
        for n, top in enumerate(choice["logprobs"]["top_logprobs"])
        for token, value in top.items()
    }
    return flat | {
        ("prompt", n, entry["decoded_token"], entry["rank"]): entry["logprob"]
        for n, position in enumerate(choice["prompt_logprobs"][1:])
        for entry in position.values()
    }


def follow_ups_find_their_cache(server):
    workers = [worker["id"] for worker in server.workers()]
    for worker, topic in zip(reversed(workers), ("A fox", "The moon"), strict=False):
        story, blocks = [say("user", f"{topic} is the topic. " * 30)], server.total("cached_blocks")
        server.chat(story, max_tokens=1, dyn={"worker": worker})
        wait_until(lambda: server.total("cached_blocks") >= blocks + 3)  # noqa: B023
        for _ in range(2):
            again = server.chat([*story, say("assistant", "Yes."), *HELLO], max_tokens=1)
            assert again.headers["x-dyn-worker"] == worker
            assert int(again.headers["x-dyn-expected-cached-tokens"]) >= 96
            assert again.json()["usage"]["prompt_tokens_details"]["cached_tokens"] >= 96


def check_structured_output(server, engine, post):
    """Spread over the starts, which give SGLang each of its libraries."""
    backend = GRAMMARS[post]
    check_thinking(server, backend)
    check_shapes(server, backend)
    check_white_space_is_bounded(server, backend)
    narrow = server.chat(**THINKING_OFF, **json_schema(NEEDS_LLGUIDANCE))
    if engine is SGLANG and backend == "xgrammar":
        assert "maxLength and pattern" in narrow.json()["error"]["message"]
    else:
        assert narrow.json()["choices"][0]["message"]["content"] in ('"a"', '"aa"')
    assert server.chat(max_tokens=2).is_success


@pytest.fixture(scope="module")
def on_transformers():
    flags = ("--backend", "transformers", "--chat-template", TEMPLATE)
    with Server(model_dir(weights=True), *flags) as server:
        return answers(server.ready()), scores(server)


@pytest.mark.engine
@pytest.mark.parametrize(
    ("engine", "pre", "post"),
    [
        *((VLLM, pre, post) for pre in STAGE_FLAGS for post in STAGE_FLAGS),
        # The stages never meet, and starts are slow.
        *((SGLANG, code, code) for code in STAGE_FLAGS),
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_no_backend_or_stage_changes_an_answer_or_the_routing(on_transformers, engine, pre, post):
    flags = STAGE_FLAGS[pre].format("preprocessor"), STAGE_FLAGS[post].format("postprocessor")
    workers = 2 if pre == post == "engine" else 1
    flags += ("--dyn-workers", workers, "--chat-template", TEMPLATE, *CONTEXT[engine.name])
    if engine is SGLANG and post == "engine":
        flags += ("--dyn-grammar-backend", "xgrammar")
    with engine.serve(model_dir(weights=True), *flags, env=QUICK_START) as server:
        assert server.ready().stages() == (pre, post)
        assert answers(server) == on_transformers[0]
        assert scores(server) == pytest.approx(on_transformers[1], abs=0.01)
        follow_ups_find_their_cache(server)
        if pre == post:
            check_structured_output(server, engine, post)


@pytest.mark.engine
@every_engine
def test_dyn_verify_passes_every_check(engine, tmp_path):
    flags = [*engine.flags, *CONTEXT[engine.name], *adapter_flags(engine, tmp_path)]
    flags += {
        "vllm": ["--scheduling-policy", "priority"],
        "sglang": ["--enable-priority-scheduling"],
    }[engine.name]
    env, prefix = {}, loopback_only()
    if prefix:
        flags += ["--data-parallel-size", 2]
        env = {"SGLANG_CPU_OMP_THREADS_BIND": "0|1"}  # it would want a NUMA node for each rank
    result = engine.run_dyn(
        "verify", model_dir(weights=True), "--json", *flags, env=env, prefix=prefix or ()
    )
    assert result.returncode == 0, result.stdout + result.stderr
    others = [c["check"] for c in json.loads(result.stdout)["checks"] if c["result"] != "pass"]
    assert others == ([] if prefix else ["rank_pinning"]) + ["speculation_metrics"]
    if not prefix:
        pytest.skip("all but ranks passed; those need a network namespace")


@pytest.mark.engine
@every_engine
def test_a_foreign_tokenizer_and_parser_an_adapter_and_the_engines_death(engine, tmp_path):
    """In one test, since each start takes most of a minute."""
    folder = model_without_tokenizer_json(tmp_path / "model")
    (folder / "model.safetensors").symlink_to(model_dir(weights=True) / "model.safetensors")
    parser = {"vllm": "xlam", "sglang": "step3"}[engine.name]
    flags = ("--tool-call-parser", parser, *adapter_flags(engine, tmp_path / "adapter"))
    with engine.serve(folder, *flags, *CONTEXT[engine.name], "--dyn-max-restarts=0") as server:
        assert server.ready().stages() == ("engine", "engine")
        question = [say("user", "What is the capital of France?")]
        fields = {"temperature": 0, "max_tokens": 16, "logprobs": True, "tools": [WEATHER]}
        (plain,) = server.chat(question, **fields).json()["choices"]
        assert "Paris" in plain["message"]["content"]
        assert " Paris" in [token["token"] for token in plain["logprobs"]["content"]]

        (adapted,) = server.chat(question, model="odd", **fields).json()["choices"]
        assert adapted["message"] != plain["message"]

        processes = server.descendants()
        engine_core(psutil.Process(server.process.pid)).kill()
        assert server.exit_status() == 1
        assert "No worker is left: worker-0 failed: " in server.log
        assert not any(map(is_running, processes))


@pytest.mark.parametrize(
    ("engine", "differing"),
    [(VLLM, set()), (SGLANG, {"continued message"})],
    ids=["vllm", "sglang"],
)
def test_dyn_check_shows_where_an_engine_goes_its_own_way(model, engine, differing):
    template = data_file("chat-templates/qwen3_5_think.jinja")
    result = engine.run_dyn("check", model, "--chat-template", template, "--json")
    cases = json.loads(result.stdout)["cases"]
    assert {case["name"] for case in cases if not case["same"]} == differing
    assert {"tool call", "earlier reasoning"} <= {case["name"] for case in cases}
    assert result.returncode == bool(differing)
