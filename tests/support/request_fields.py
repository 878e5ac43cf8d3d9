"""Checks of request fields that every real engine must pass. They need `PONDERING_TEMPLATE`."""

import json
import re

from tests.support.chats import CLOCK, say
from tests.support.constraints import THINKING_OFF, json_schema

STORY = [say("user", "Tell me a story.")]
PONDER = {"temperature": 0, "chat_template_kwargs": {"ponder": True}}
COUNTING = "1, 2, 3,"


def check_thinking_budget(server, backend):
    """The answer after a budget is what the model writes after the same tokens as a prompt."""
    fields = {"thinking_token_budget": 4, "return_token_ids": True, **PONDER}
    body = server.chat(STORY, max_tokens=14, logprobs=True, ignore_eos=True, **fields).json()
    (choice,), closing = body["choices"], _tokenize(server, prompt="</think>")
    generated, answer_start = choice["token_ids"], 4 + len(closing)
    assert generated[4:answer_start] == closing
    assert len(generated) == len(choice["logprobs"]["content"]) == 14
    assert body["usage"]["completion_tokens_details"] == {"reasoning_tokens": 4}
    prompt = _tokenize(server, messages=STORY, **PONDER) + generated[:answer_start]
    expected = _complete(server, prompt, max_tokens=14 - answer_start, ignore_eos=True)
    assert generated[answer_start:] == expected["token_ids"]

    reasoning = choice["message"]["reasoning"].lstrip("\n")  # the engines' parsers keep this
    fields |= {"max_tokens": 40, "structured_outputs": {"backend": backend}}
    choice = _read_choice(server.chat(STORY, **json_schema({"const": 7}), **fields))
    assert (choice["message"]["reasoning"], choice["finish_reason"]) == (reasoning, "stop")
    assert json.loads(choice["message"]["content"]) == 7
    fields |= {"max_tokens": 60, "tools": [CLOCK], "tool_choice": "required"}
    choice = _read_choice(server.chat(STORY, parallel_tool_calls=False, **fields))
    assert choice["message"]["tool_calls"][0]["function"]["name"] == "get_time"


def check_banned_tokens(server, *, bans_phrases):
    """Banning the likeliest tokens gives the next one in the model's own logprobs."""
    fields = {"max_tokens": 1, "logprobs": 4, "return_tokens_as_token_ids": True}
    (top,) = _complete(server, "The capital of France is", **fields)["logprobs"]["top_logprobs"]
    ranked = [int(label.removeprefix("token_id:")) for label in sorted(top, key=top.get)][::-1]

    def generate(**fields):
        return _complete(server, "The capital of France is", max_tokens=1, **fields)["token_ids"]

    best = server.http.post("/detokenize", json={"tokens": ranked[:1]}).json()["prompt"]
    assert generate(bad_words=[best.strip()]) == ranked[1:2]
    assert generate(allowed_token_ids=ranked[2:]) == ranked[2:3]
    assert generate(allowed_token_ids=ranked[2:], logit_bias={ranked[0]: 100}) == ranked[2:3]
    sampled = _complete(server, "Hi", temperature=2, max_tokens=8, allowed_token_ids=ranked)
    assert set(sampled["token_ids"]) <= set(ranked)

    response = server.complete(COUNTING, temperature=0, max_tokens=6, bad_words=["4, 5"])
    if bans_phrases:
        assert re.fullmatch(" 4, [^5].*", _read_choice(response)["text"], re.DOTALL)
    else:
        assert response.json()["error"]["param"] == "bad_words"


def check_stops_beside_a_grammar(server, backend):
    def generate(regex, **fields):
        constraint = {"regex": regex, "backend": backend}
        choice = _complete(server, COUNTING, structured_outputs=constraint, **fields)
        return choice["text"], choice["finish_reason"]

    numbers = r"( \d,)+"
    assert generate(numbers, stop="6") == (" 4, 5, ", "stop")
    # The grammar ends before `min_tokens`, where an engine could be left without a token.
    assert generate(" 4", min_tokens=8, temperature=1) == (" 4", "stop")
    assert generate(" 4", ignore_eos=True) == (" 4", "stop")
    eager_to_end = {"logit_bias": {2: 100}, "max_tokens": 12}
    assert generate(numbers, **eager_to_end) == (" 4,", "stop")
    assert generate(numbers, min_tokens=5, **eager_to_end) == (" 4, 5,", "stop")
    assert generate(numbers, ignore_eos=True, **eager_to_end) == (" 4, 5, 6, 7,", "length")
    five = _tokenize(server, prompt="5")
    assert generate(numbers, stop_token_ids=five) == (" 4, ", "stop")

    strict = {"type": "function", "function": CLOCK["function"] | {"strict": True}}
    fields = {"tools": [strict], "structured_outputs": {"backend": backend}, **THINKING_OFF}
    choice = _read_choice(server.chat(STORY, stop=" ", min_tokens=1, temperature=0, **fields))
    assert choice["finish_reason"] == "stop"


def _read_choice(response):
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]


def _complete(server, prompt, **fields):
    fields = {"temperature": 0, "return_token_ids": True} | fields
    return _read_choice(server.complete(prompt, **fields))


def _tokenize(server, **body):
    return server.http.post("/tokenize", json=body).json()["tokens"]
