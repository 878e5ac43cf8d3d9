"""`dyn serve` on the real model, started from the example config. All tests share one server."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import transformers

from dyn_cli.core.grammar import GRAMMAR_BACKENDS
from tests.support.chats import PONDERING_TEMPLATE
from tests.support.constraints import check_constraint_kinds, check_reasoning_is_unconstrained
from tests.support.engines import ROOT
from tests.support.models import model_dir
from tests.support.request_fields import (
    check_banned_tokens,
    check_stops_beside_a_grammar,
    check_thinking_budget,
)
from tests.support.server import HELLO, Server, wait_until

pytestmark = pytest.mark.engine

# The second is longer than the config's --max-num-batched-tokens, so it is prefilled in chunks.
QUESTIONS = ["What is the capital of France?", "Write a poem about the sea. " * 50, "Hi"]


@pytest.fixture(scope="module")
def server():
    model_dir(weights=True)  # the server runs offline, so download the weights first
    config = ROOT / "configs/transformers.yaml"
    with Server("--config", config, "--chat-template", PONDERING_TEMPLATE) as server:
        yield server.ready()
        assert server.stop() == 0


def test_concurrent_streams_match_transformers_generate(server):
    directory = model_dir(weights=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    tokenizer.chat_template = PONDERING_TEMPLATE
    model = transformers.AutoModelForCausalLM.from_pretrained(directory, dtype="float32")
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]

    def generate(messages):
        inputs = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt"
        )
        output = model.generate(**inputs, do_sample=False, max_new_tokens=20)
        return tokenizer.decode(output[0, inputs.input_ids.shape[1] :], skip_special_tokens=True)

    def stream(messages):
        chunks = client.chat.completions.create(
            model="smol", messages=messages, temperature=0, max_tokens=20, stream=True
        )
        return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)

    with server.openai() as client, ThreadPoolExecutor(3) as threads:
        responses = list(threads.map(stream, chats))
    assert responses == [generate(messages) for messages in chats]
    assert "Paris" in responses[0]


def test_a_repeated_prompt_is_cached_and_the_router_knows_it(server):
    chat = [{"role": "user", "content": "Name a colour. " * 20}]
    first, second = (server.chat(chat, temperature=0, max_tokens=4).json() for _ in range(2))
    assert second["choices"] == first["choices"]
    cached_tokens = second["usage"]["prompt_tokens_details"]["cached_tokens"]
    assert cached_tokens == (second["usage"]["prompt_tokens"] - 1) // 16 * 16
    assert server.total("cached_blocks") >= cached_tokens // 16


def test_a_client_that_disconnects_aborts_its_request(server):
    with server.unread_request(messages=HELLO, ignore_eos=True):
        wait_until(lambda: server.total("engine_running"))
    server.wait_until_idle()


@pytest.mark.parametrize("backend", GRAMMAR_BACKENDS)
def test_every_finished_response_matches_its_constraint(server, backend):
    check_constraint_kinds(server, backend)


@pytest.mark.parametrize("backend", GRAMMAR_BACKENDS)
def test_reasoning_is_not_constrained(server, backend):
    check_reasoning_is_unconstrained(server, backend)


@pytest.mark.parametrize("backend", GRAMMAR_BACKENDS)
def test_an_answer_follows_a_thinking_budget(server, backend):
    check_thinking_budget(server, backend)


def test_banned_tokens_are_not_generated(server):
    check_banned_tokens(server, bans_phrases=True)


@pytest.mark.parametrize("backend", GRAMMAR_BACKENDS)
def test_stop_conditions_work_beside_a_grammar(server, backend):
    check_stops_beside_a_grammar(server, backend)
