"""vLLM's own renderer, detokenizer and parsers in place of dyn's."""

import json

import pytest

from tests.support.chats import TOOL_TEMPLATE, WEATHER, say
from tests.support.data import data_file
from tests.support.engines import VLLM_ENV, VLLM_FLAGS, vllm_python
from tests.support.models import model_dir, model_without_tokenizer_json
from tests.support.server import HELLO, Server, run_dyn, wait_until

pytestmark = pytest.mark.engine

FLAGS = {"dyn": "--no-dyn-backend-{}", "engine": "--dyn-backend-{}"}
# The small model never thinks unasked, so the prompt can open the block for it.
TEMPLATE = TOOL_TEMPLATE.replace("<think></think>", "") + "{% if ponder %}<think>{% endif %}"
CHATS = [
    {
        "messages": [say("system", "Be brief. 雪"), *HELLO],
        "chat_template_kwargs": {"enable_thinking": False},
    },
    {"messages": [say("user", "Weather in Oslo?")], "chat_template_kwargs": {"ponder": True}},
    {"messages": HELLO, "tools": [WEATHER], "chat_template_kwargs": {"enable_thinking": False}},
]
TEXTS = [{"prompt": "1, 2, 3,", "stop": [", 7"]}, {"prompt": "雪 雪 雪 雪"}]


def serve(folder, *flags):
    engine = ("--backend", "vllm", "--dyn-python", vllm_python(), *VLLM_FLAGS)
    return Server(folder, *engine, "--max-model-len", 1024, *flags, env=VLLM_ENV)


def check(folder, *flags):
    engine = ("--backend", "vllm", "--dyn-python", vllm_python())
    return run_dyn("check", folder, *engine, *flags, env=VLLM_ENV)


def answers(server):
    greedy = {"temperature": 0, "max_tokens": 15, "return_token_ids": True}
    responses = [server.chat(**greedy | body) for body in CHATS]
    responses += [server.complete(**greedy | body) for body in TEXTS]
    bodies = [response.json() for response in responses]
    for name in ("reasoning", "reasoning_content"):  # dyn drops the newlines that frame it
        message = bodies[1]["choices"][0]["message"]
        message[name] = message[name].strip()
    return [(body["choices"], body["usage"]["prompt_tokens"]) for body in bodies]


def follow_ups_find_their_cache(server):
    for worker, topic in (("worker-1", "A fox"), ("worker-0", "The moon")):
        story, blocks = [say("user", f"{topic} is the topic. " * 30)], server.total("cached_blocks")
        server.chat(story, max_tokens=1, dyn={"worker": worker})
        wait_until(lambda: server.total("cached_blocks") >= blocks + 3)  # noqa: B023
        for _ in range(2):
            again = server.chat([*story, say("assistant", "Yes."), *HELLO], max_tokens=1)
            assert again.headers["x-dyn-worker"] == worker
            assert again.json()["usage"]["prompt_tokens_details"]["cached_tokens"] >= 96


@pytest.mark.timeout(1500)
def test_all_four_combinations_give_equal_answers_and_keep_kv_routing():
    results = []
    for pre, post in [(pre, post) for pre in FLAGS for post in FLAGS]:
        flags = FLAGS[pre].format("preprocessor"), FLAGS[post].format("postprocessor")
        flags += ("--dyn-workers", 2, "--chat-template", TEMPLATE)
        with serve(model_dir(weights=True), *flags) as server:
            assert server.ready().stages() == (pre, post)
            results.append(answers(server))
            follow_ups_find_their_cache(server)
    assert results[0][1][0][0]["message"]["reasoning"]
    assert results == results[:1] * 4


def test_a_tokenizer_that_only_the_engine_loads_and_a_parser_that_only_it_knows(tmp_path):
    folder = model_without_tokenizer_json(tmp_path)
    (folder / "model.safetensors").symlink_to(model_dir(weights=True) / "model.safetensors")
    with serve(folder, "--tool-call-parser", "xlam") as server:
        assert server.ready().stages() == ("engine", "engine")
        question = [say("user", "What is the capital of France?")]
        answer = server.chat(question, temperature=0, max_tokens=16, tools=[WEATHER]).json()
        assert "Paris" in answer["choices"][0]["message"]["content"]
        assert server.complete("a", logit_bias=dict.fromkeys(range(1025), 1)).status_code == 400
        assert server.complete("a", min_tokens=1, stop_token_ids=[*range(200)]).status_code == 400


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think"])
def test_dyn_check_finds_that_both_agree(model, name):
    result = check(model, "--chat-template", data_file(f"chat-templates/{name}.jinja"), "--json")
    report = json.loads(result.stdout)
    assert [case for case in report["cases"] if not case["same"]] == []
    assert {"tool call", "earlier reasoning"} <= {case["name"] for case in report["cases"]}
    assert result.returncode == 0
