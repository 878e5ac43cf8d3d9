"""The request fields of vLLM, SGLang and llama.cpp are supported, or rejected by name."""

import pytest

from dyn_cli.core.packed import PackedPrompt, pack_tokens
from dyn_cli.frontend.serving.truncation import PromptTruncation, truncate_prompt
from tests.support.chats import script
from tests.support.constraints import THINKING_OFF
from tests.support.parsing import get_harness
from tests.support.server import HELLO

WORDS = "one two three four five six"
BODIES = {
    "/v1/chat/completions": {"messages": HELLO, "max_tokens": 1},
    "/v1/completions": {"prompt": "Hi", "max_tokens": 1},
    "/v1/responses": {"input": "Hi", "max_output_tokens": 1},
    "/v1/messages": {"messages": HELLO, "max_tokens": 1},
}
LLAMA_CPP_DEFAULTS = {
    "n_predict": -1,
    "repeat_penalty": 1.0,
    "repeat_last_n": 64,
    "typical_p": 1.0,
    "mirostat": 0,
    "mirostat_tau": 5.0,
    "dry_multiplier": 0.0,
    "dry_base": 1.75,
    "grammar": "",
    "cache_prompt": True,
    "id_slot": -1,
    "n_probs": 0,
    "lora": [],
    "json_schema": None,
}


def read_choice(response):
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]


def explain_prompt(server, **body):
    response = server.http.post("/dyn/explain", json=body)
    assert response.status_code == 200, response.text
    return response.json()["prompt"]


@pytest.mark.parametrize(
    "fields",
    [
        {"grammar": 'root ::= "7"'},
        {"ebnf": 'root ::= "7"'},
        {"regex": "7"},
        {"json_schema": {"const": 7}},
        {"json_schema": '{"const": 7}'},
    ],
)
def test_a_shape_is_enforced_in_any_spelling(agent_sim, fields):
    assert read_choice(agent_sim.chat(**fields))["message"]["content"].strip() == "7"
    assert read_choice(agent_sim.complete("Hi", **fields))["text"].strip() == "7"


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"n_predict": 2}, "one two"),
        ({"n_predict": 2, "max_tokens": 2}, "one two"),
        ({"stop": "two", "no_stop_trim": True}, "one two"),
        ({"lora_path": None, "custom_params": {}, "stop_regex": []}, WORDS),
    ],
)
def test_an_alias_has_the_effect_of_dyns_field(sim, fields, text):
    assert read_choice(sim.complete("Hi", **fields, **script(WORDS)))["text"] == text


def test_routed_dp_rank_pins_the_rank(sim):
    for rank in (0, 1):
        assert sim.chat(routed_dp_rank=rank, max_tokens=1).headers["x-dyn-dp-rank"] == str(rank)


@pytest.mark.parametrize(
    "fields",
    [
        {"thinking": {"type": "disabled"}},
        {"thinking": False},
        {"enable_thinking": False},
        {"reasoning": {"enabled": False}},
        {"reasoning": {"effort": "none"}},
    ],
)
def test_thinking_is_turned_off_in_any_spelling(agent_sim, fields):
    prompt = explain_prompt(agent_sim, messages=HELLO, **fields)
    assert prompt == explain_prompt(agent_sim, messages=HELLO, **THINKING_OFF)
    assert prompt != explain_prompt(agent_sim, messages=HELLO)


@pytest.mark.parametrize("route", BODIES)
@pytest.mark.parametrize(
    "fields",
    [
        {"lora_path": "missing"},
        {"stop_regex": "a+"},
        {"input_ids": [5, 6]},
        {"separate_reasoning": False},
        {"custom_logit_processor": "{}"},
        {"custom_params": {"other": 1}},
        {"mirostat": 2},
        {"logprob_token_ids": [5]},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_every_api_rejects_what_dyn_lacks_by_name(sim, route, fields):
    response = sim.http.post(route, json=BODIES[route] | fields)
    assert response.status_code == 400
    assert next(iter(fields)) in response.json()["error"]["message"]


@pytest.mark.parametrize("route", BODIES)
def test_every_api_accepts_llama_cpps_defaults(sim, route):
    response = sim.http.post(route, json=BODIES[route] | LLAMA_CPP_DEFAULTS)
    assert response.status_code == 200, response.text


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"n_predict": 2, "max_tokens": 3}, "n_predict and max_tokens are the same setting"),
        ({"n_predict": "2"}, "n_predict: Expected int"),
        ({"repeat_penalty": 0}, "repeat_penalty: Expected"),
        ({"thinking": {"budget_tokens": -2}}, "thinking.budget_tokens: Expected"),
        ({"thinking": {"type": "maybe"}}, "thinking.type: Invalid enum value"),
        ({"regex": "a", "ebnf": 'root ::= "b"'}, "regex and ebnf each ask for a different"),
        ({"allowed_token_ids": []}, "allowed_token_ids: Expected"),
        ({"allowed_token_ids": [10**6]}, "allowed_token_ids has the token id 1000000"),
        ({"allowed_token_ids": [2], "min_tokens": 1}, "only tokens that end the response"),
        ({"bad_words": [" "]}, "bad_words has an empty word"),
        ({"bad_words": ["a"] * 129}, "bad_words: Expected"),
        ({"truncate_prompt_tokens": 0}, "truncate_prompt_tokens is 0"),
    ],
)
def test_a_bad_value_is_reported_under_the_clients_name(sim, fields, message):
    response = sim.chat(**fields)
    assert response.status_code == 400
    assert message in response.json()["error"]["message"]


def test_sim_keeps_to_allowed_token_ids_and_bad_words(sim):
    allowed = get_harness().encode(" one two three")
    choice = read_choice(sim.complete("Hi", allowed_token_ids=allowed, bad_words=["two"]))
    assert set(choice["text"].split()) == {"one", "three"}


@pytest.mark.parametrize(
    ("fields", "prompt"),
    [
        ({"truncate_prompt_tokens": 2}, " five six"),
        ({"truncate_prompt_tokens": 2, "truncation_side": "right"}, "one two"),
        ({"truncate_prompt_tokens": 99}, WORDS),
        ({"truncate_prompt_tokens": -1, "max_tokens": 1021}, " four five six"),
    ],
)
def test_a_prompt_is_truncated(sim, fields, prompt):
    for given in WORDS, get_harness().encode(WORDS):
        assert explain_prompt(sim, prompt=given, **fields) == prompt


def test_a_chat_far_beyond_the_context_can_be_truncated(sim):
    messages = [{"role": "user", "content": "word " * 20_000}]
    assert sim.chat(messages).status_code == 400
    usage = sim.chat(messages, truncate_prompt_tokens=-1, max_tokens=24).json()["usage"]
    assert usage["prompt_tokens"] == 1000


@pytest.mark.parametrize(
    ("length", "side", "expected"),
    [(4, "left", [1, 7, 8, 2]), (3, "right", [1, 5, 2]), (2, "left", [1, 2]), (1, "left", [2])],
)
def test_truncation_keeps_the_tokens_that_the_tokenizer_added(length, side, expected):
    prompt = PackedPrompt(pack_tokens([1, 5, 6, 7, 8, 2]))
    prompt = truncate_prompt(prompt, PromptTruncation(length, side), pack_tokens([1, 2]))
    assert prompt.token_ids.tolist() == expected
