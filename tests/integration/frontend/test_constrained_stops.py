"""`stop`, `stop_token_ids`, `min_tokens` and `ignore_eos` beside a schema or a tool's grammar."""

import json
import re

import pytest

from dyn_cli.core.grammar import GRAMMAR_BACKENDS
from tests.support.chats import WEATHER, hermes, script
from tests.support.constraints import THINKING_OFF, force_tool, json_schema
from tests.support.parsing import get_harness
from tests.support.server import HELLO

STRICT = [{"type": "function", "function": WEATHER["function"] | {"strict": True}}]
CALL = hermes("get_weather", city="Oslo")
NUMBERS = json_schema({"type": "array"})
each_step_size = pytest.mark.parametrize("tokens_per_step", [1, 3, 999])


def read_choice(response):
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]


def summarize(response):
    """Return the content, each call's arguments, and the finish reason."""
    choice = read_choice(response)
    calls = [call["function"]["arguments"] for call in choice["message"].get("tool_calls", ())]
    return choice["message"]["content"], calls, choice["finish_reason"]


@each_step_size
@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (CALL, (None, ['{"city": "Oslo"}'], "tool_calls")),
        ("It rains. Observation: wet", ("It rains. ", [], "stop")),
        ("It rains. Observ", ("It rains. Observ", [], "stop")),
        ("<think>Observation: none</think>Dry.", ("Dry.", [], "stop")),
    ],
)
def test_a_stop_string_works_with_strict_tools_as_without(
    agent_sim, reply, expected, tokens_per_step
):
    fields = {"stop": ["Observation:"], **script(reply, tokens_per_step=tokens_per_step)}
    strict, lax = (agent_sim.chat(tools=tools, **fields) for tools in (STRICT, [WEATHER]))
    assert summarize(strict) == summarize(lax) == expected
    assert strict.json()["usage"]["completion_tokens"] == lax.json()["usage"]["completion_tokens"]


@pytest.mark.parametrize(
    ("stop", "expected"),
    [
        ("</tool_call>", (None, ['{"city": "Oslo"}'], "tool_calls")),
        ("slo", (None, ['{"city": "O'], "stop")),
    ],
)
def test_only_a_complete_call_finishes_with_tool_calls(agent_sim, stop, expected):
    fields = {"tools": [WEATHER], "tool_choice": "required", **script(f"{CALL}\n{CALL}")}
    assert summarize(agent_sim.chat(stop=stop, **fields)) == expected


@each_step_size
@pytest.mark.parametrize(
    ("fields", "content"),
    [
        ({"stop": ["\n", "3"]}, "[1,2,"),
        ({"stop": "3", "include_stop_str_in_output": True}, "[1,2,3"),
        ({"stop": ",", "stop_in_reasoning": True}, ""),
        ({"stop": ",", "min_tokens": 99}, "[1,2,3,4]"),
        ({"stop_token_ids": "3"}, "[1,2,"),
        ({"stop_token_ids": "3", "include_stop_str_in_output": True}, "[1,2,3"),
    ],
)
def test_a_stop_cuts_json_short(agent_sim, fields, content, tokens_per_step):
    if "stop_token_ids" in fields:
        fields = fields | {"stop_token_ids": get_harness().encode(fields["stop_token_ids"])}
    reply = script("<think>a,\nb</think>\n\n[1,2,3,4]", tokens_per_step=tokens_per_step)
    text, _, finish = summarize(agent_sim.chat(**NUMBERS, **fields, **reply))
    assert (text or "", finish) == (content, "stop")


def test_messages_names_the_stop_sequence(agent_sim):
    tool = {"name": "get_time", "input_schema": {"type": "object"}, "strict": True}
    body = {"messages": HELLO, "max_tokens": 50, "tools": [tool], "stop_sequences": ["END"]}
    message = agent_sim.http.post("/v1/messages", json=body | script("Yes END no")).json()
    assert (message["stop_reason"], message["stop_sequence"]) == ("stop_sequence", "END")


@pytest.mark.parametrize("backend", GRAMMAR_BACKENDS)
@pytest.mark.parametrize("limit", [{"min_tokens": 80}, {"ignore_eos": True}])
def test_an_output_is_lengthened_only_as_far_as_its_grammar_allows(agent_sim, backend, limit):
    fields = {"max_tokens": 80, **limit, **THINKING_OFF}

    def chat(**constraint):
        return agent_sim.chat(structured_outputs={"backend": backend, **constraint}, **fields)

    assert summarize(chat(choice=["yes"])) == ("yes", [], "stop")
    endless = chat(regex="[a-z ]+")
    assert re.fullmatch("[a-z ]+", summarize(endless)[0])
    assert endless.json()["usage"]["completion_tokens"] == 80

    fields["tools"] = STRICT
    assert chat().json()["usage"]["completion_tokens"] == 80
    fields["tool_choice"] = force_tool("get_weather")
    fields["tools"] = [{"type": "function", "function": {"name": "get_weather"}}]
    _, (arguments,), _ = summarize(chat())
    assert json.loads(arguments) == {}
