"""What holds across the dialects."""

import contextlib
import json
import signal

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dyn_cli.frontend.protocols.anthropic import request as anthropic
from dyn_cli.frontend.protocols.common.fields import FieldValidator, convert
from dyn_cli.frontend.protocols.openai.request import ChatBody
from dyn_cli.frontend.protocols.responses import request as responses
from dyn_cli.processing.preprocessor import default_preprocessor
from tests.support.chats import API_SETTINGS, WEATHER, call, say
from tests.support.data import template
from tests.support.models import card_of
from tests.support.openapi import check
from tests.support.server import HELLO

FUNCTION, ARGUMENTS, ID = WEATHER["function"], '{"city": "Oslo"}', "call_abcDEF123"
CHAT = {
    "tools": [WEATHER],
    "messages": [
        say("system", "Be brief."),
        say("user", "Weather?"),
        say("assistant", "Wait.", reasoning="Hm.", tool_calls=[call("get_weather", ARGUMENTS, ID)]),
        say("tool", "Snow.", tool_call_id=ID),
    ],
}
RESPONSES = {
    "tools": [{"type": "function", "strict": False, **FUNCTION}],
    "instructions": "Be brief.",
    "input": [
        say("user", [{"type": "input_text", "text": "Weather?"}]),
        {
            "type": "reasoning",
            "summary": [],
            "content": [{"type": "reasoning_text", "text": "Hm."}],
        },
        say("assistant", [{"type": "output_text", "text": "Wait."}], type="message"),
        {"type": "function_call", "call_id": ID, "name": "get_weather", "arguments": ARGUMENTS},
        {"type": "function_call_output", "call_id": ID, "output": "Snow."},
    ],
}
MESSAGES = {
    "tools": [
        {
            "input_schema": FUNCTION["parameters"],
            "name": "get_weather",
            "description": FUNCTION["description"],
        }
    ],
    "system": [
        {"type": "text", "text": "x-anthropic-billing-header: 1"},
        {"type": "text", "text": "Be brief."},
    ],
    "messages": [
        say("user", "Weather?"),
        say(
            "assistant",
            [
                {"type": "thinking", "thinking": "Hm.", "signature": "s"},
                {"type": "text", "text": "Wait."},
                {"type": "tool_use", "id": ID, "name": "get_weather", "input": {"city": "Oslo"}},
            ],
        ),
        say(
            "user",
            [
                {
                    "type": "tool_result",
                    "tool_use_id": ID,
                    "content": [{"type": "text", "text": "Snow."}],
                }
            ],
        ),
    ],
}
ROUTES = {"/v1/chat/completions": CHAT, "/v1/responses": RESPONSES, "/v1/messages": MESSAGES}
GREETINGS = {
    "/v1/chat/completions": {"messages": HELLO},
    "/v1/responses": {"input": "Hi"},
    "/v1/messages": {"messages": HELLO},
    "/invocations": {"inputs": "Hi"},
}


def as_chat(dialect, fields):
    return dialect.to_chat(dialect.read_body(fields, FieldValidator(strict=True)), fields)


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "gptoss", "mistral_nemo", "glm4moe"])
def test_one_conversation_has_the_same_prompt_ids(model, name):
    preprocessor = default_preprocessor(card_of(model, chat_template=template(name)))
    chats = CHAT, as_chat(responses, RESPONSES), as_chat(anthropic, MESSAGES)
    first, *others = (
        preprocessor.encode(convert(c, ChatBody).chat(API_SETTINGS)).token_ids for c in chats
    )
    assert others == [first, first]
    assert "Snow." in preprocessor.decode(first)


def test_and_so_the_same_answer_from_a_running_tree(agent_sim):
    """The sim's words are a function of the prompt's ids."""
    chat, response, message = (agent_sim.http.post(r, json=b).json() for r, b in ROUTES.items())
    text = chat["choices"][0]["message"]["content"]
    assert response["output"][0]["content"][0]["text"] == message["content"][0]["text"] == text


def test_instructions_and_a_developer_item_become_one_leading_system_message(model):
    preprocessor = default_preprocessor(card_of(model, chat_template=template("qwen3_5_think")))
    fields = {"instructions": "One.", "input": [say("developer", "Two."), *HELLO]}
    prompt = preprocessor.encode(convert(as_chat(responses, fields), ChatBody).chat(API_SETTINGS))
    text = preprocessor.decode(prompt.token_ids)
    assert text.startswith("<|im_start|>system\nOne.\n\nTwo.<|im_end|>\n<|im_start|>user")


@pytest.mark.parametrize("route", GREETINGS)
def test_plain_curl_nulls_and_unknown_fields(agent_sim, route):
    body = json.dumps(GREETINGS[route] | {"temperature": None, "tools": None, "trace_tag": 1})
    form = {"content-type": "application/x-www-form-urlencoded"}
    assert agent_sim.http.post(route, content=body, headers=form).status_code == 200


def places(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from places(value[key], (*path, key))


def with_value(body, path, value):
    if not path:
        return value
    changed = body.copy()
    changed[path[0]] = with_value(body[path[0]], path[1:], value)
    return changed


RICH = {
    "/v1/responses": RESPONSES
    | {"tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": RESPONSES["tools"]}},
    "/v1/messages": MESSAGES | {"tool_choice": {"type": "auto"}, "thinking": {"type": "adaptive"}},
    "/invocations": {
        "inputs": ["a"],
        "adapters": [],
        "parameters": {"n": 1, "seed": 1, "stop_sequences": ["a"], "top_n_tokens": 1},
    },
}
ODD = [None, True, -1, 2**70, 0.5, "", "x", [], [[]], ["x"], [{}], {}, {"type": []}]


@pytest.mark.parametrize("route", RICH)
@given(data=st.data())
def test_no_wrong_value_gives_a_500(agent_sim, route, data):
    path = data.draw(st.sampled_from(list(places(RICH[route]))))
    body = with_value(RICH[route], path, data.draw(st.sampled_from(ODD)))
    assert agent_sim.http.post(route, json=body).status_code in (200, 400, 404, 424)


@pytest.mark.slow
def test_the_strict_switch_keys_and_a_worker_lost_in_each_stream(start_sim):
    flags = ("--dyn-strict-fields", "--api-key", "k", "--reply-tokens", 5000, "--dyn-max-tries", 1)
    with start_sim(*flags) as server, contextlib.ExitStack() as stack:
        http = server.ready().http
        assert http.get("/ping").status_code == 200
        assert http.post("/v1/messages").json()["error"]["type"] == "authentication_error"
        assert http.post("/invocations").json()["code"] == 401
        http.headers["x-api-key"] = "k"
        streams = []
        for route, body in GREETINGS.items():
            assert "--dyn-strict-fields" in http.post(route, json=body | {"trace_tag": 1}).text
            long = {"parameters": {"max_new_tokens": 5000}} if "inputs" in body else {}
            streams.append(
                stack.enter_context(http.stream("POST", route, json=body | long | {"stream": True}))
            )
        psutil.Process(server.workers()[0]["pid"]).send_signal(signal.SIGKILL)
        chat, response, message, lmi = (stream.read().decode().split("\n") for stream in streams)
    assert "was lost" in json.loads(chat[-5].removeprefix("data: "))["error"]["message"]
    failed = check(json.loads(response[-3].removeprefix("data: ")), "ResponseFailedEvent")
    assert "was lost" in failed["response"]["error"]["message"]
    assert message[-4] == "event: error"
    last = json.loads(lmi[-2])
    assert last["token"] == {"id": -1, "text": "", "log_prob": -1, "special_token": True}
    assert last["details"]["finish_reason"] == "error"
