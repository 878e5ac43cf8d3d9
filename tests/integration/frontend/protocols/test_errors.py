"""How each API reports a client's invalid request, and a model's malformed output."""

import pytest
from msgspec.structs import replace

from dyn_cli.backends import sim
from dyn_cli.core.errors import InvalidRequest
from tests.support.chats import WEATHER, hermes, say, script
from tests.support.in_process import InProcessServer
from tests.support.server import HELLO

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
LMI = "/invocations"
BASES = {
    CHAT: {"messages": HELLO},
    RESPONSES: {"input": "Hi"},
    MESSAGES: {"messages": HELLO, "max_tokens": 200},
    LMI: {"inputs": "Hi"},
}
FUNCTION = {"type": "function", **WEATHER["function"]}
NAMESPACE = {"type": "namespace", "name": "sky", "tools": [FUNCTION]}
TOOL = {"name": "get_weather", "input_schema": WEATHER["function"]["parameters"]}
BROKEN = '<tool_call>\n{"name": "get_weather", "arguments": {"city": Oslo}}\n</tool_call>'


def post(server, route, **fields):
    return server.http.post(route, json=BASES[route] | fields)


def read_error(server, route, **fields):
    response = post(server, route, **fields)
    assert response.status_code in (400, 424), response.text
    error = response.json()["error"]
    return error if isinstance(error, str) else error["message"]


@pytest.mark.parametrize(
    ("route", "fields", "words"),
    [
        (RESPONSES, {"max_tokens": 1}, "Use max_output_tokens"),
        (RESPONSES, {"response_format": {"type": "json_object"}}, "Use text.format"),
        (RESPONSES, {"text": {"format": {"type": "xml"}}}, "text.format.type"),
        (RESPONSES, {"tools": [FUNCTION | {"parameters": "x"}]}, "tools[0].parameters"),
        (RESPONSES, {"tools": [FUNCTION, {"type": "telepathy"}]}, "tools[1] is of type 'telep"),
        (RESPONSES, {"tools": [WEATHER]}, "tools[0], of type function, needs a name beside"),
        (RESPONSES, {"input": [{"type": "function_call_output"}]}, "needs a call_id"),
        (MESSAGES, {"stop": ["x"]}, "Use stop_sequences"),
        (MESSAGES, {"n": 2}, "n is not supported"),
        (MESSAGES, {"output_config": {"task_budget": {}}}, "output_config.task_budget is not"),
        (MESSAGES, {"tools": [TOOL | {"allowed_callers": ["code"]}]}, "allowed_callers is not"),
        (MESSAGES, {"system": "word " * 3000}, "tokens > 2047 maximum"),
        (MESSAGES, {"tools": [WEATHER]}, "must be 'custom', with a name and an input_schema"),
        (MESSAGES, {"tool_choice": "required"}, "The object's fields are type, name"),
        (MESSAGES, {"messages": [say("tool", "x")]}, "Use one of 'assistant', 'system', 'user'"),
        (CHAT, {"functions": [WEATHER["function"]]}, "Use tools"),
        (
            CHAT,
            {"messages": [say("user", [{"type": "input_text", "text": "Hi"}])]},
            "must be 'text', with a string in text",
        ),
        (CHAT, {"max_completion_tokens": 99999}, "max_completion_tokens"),
        (CHAT, {"parameters": {"max_new_tokens": 1}}, "Use fields at the top level"),
        (LMI, {"parameters": {"ignore_eos_token": 1}}, "ignore_eos_token: Expected bool"),
        (LMI, {"parameters": {"max_new_tokens": 9999}}, "max_new_tokens is 9999"),
        (LMI, {"max_new_tokens": 1}, "Use parameters.max_new_tokens"),
        (LMI, {"parameters": {"stream": True}}, "Use stream beside inputs"),
        (LMI, {"parameters": {"min_new_tokens": 50, "max_new_tokens": 5}}, "min_new_tokens"),
        (LMI, {"parameters": {"top_n_tokens": 50}}, "top_n_tokens"),
        (LMI, {"parameters": {"top_n_tokens": 1, "details": False}}, "cannot be off"),
        (LMI, {"parameters": {"stop": ["a"], "stop_sequences": ["b"]}}, "Keep one"),
    ],
)
def test_an_error_uses_the_names_and_syntax_of_the_clients_api(agent_sim, route, fields, words):
    assert words in read_error(agent_sim, route, **fields)


@pytest.mark.parametrize(
    ("route", "fields", "param"),
    [
        (CHAT, {"messages": [say("user", "word " * 3000)]}, "messages"),
        (CHAT, {"max_tokens": 1, "max_completion_tokens": 2**40}, "max_completion_tokens"),
        (CHAT, {"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        ("/v1/completions", {"prompt": "word " * 3000}, "prompt"),
        ("/v1/completions", {"prompt": "Hi", "logprobs": 21}, "logprobs"),
        (RESPONSES, {"input": "word " * 3000}, "input"),
        (RESPONSES, {"max_output_tokens": 0}, "max_output_tokens"),
        (RESPONSES, {"top_logprobs": 21}, "top_logprobs"),
        (f"{RESPONSES}/input_tokens", {"input": "word " * 200_000}, "input"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_error_from_after_parsing_names_the_clients_field(agent_sim, route, fields, param):
    response = agent_sim.http.post(route, json=BASES.get(route, {}) | fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


class RejectingEngine:
    """An engine that lacks logprobs and grammars, and rejects every request's `max_tokens`."""

    def __init__(self, launch):
        inner = sim.BACKEND.start(launch)
        self.run, self.load, self.close = inner.run, inner.load, inner.close
        self.info = replace(inner.info, refusals={"logprobs": "", "structured_outputs": ""})

    def generate(self, request):
        raise InvalidRequest("The limit is too high.", "max_tokens")


@pytest.fixture(scope="module")
def rejecting_server(card):
    with InProcessServer(card, start=RejectingEngine) as server:
        yield server


@pytest.mark.parametrize(
    ("route", "fields", "param"),
    [
        (CHAT, {"max_completion_tokens": 5}, "max_completion_tokens"),
        (CHAT, {"logprobs": True}, "logprobs"),
        (CHAT, {"guided_regex": "a"}, "guided_regex"),
        (RESPONSES, {}, "max_output_tokens"),
        (RESPONSES, {"include": ["message.output_text.logprobs"]}, "include"),
        (RESPONSES, {"text": {"format": {"type": "json_object"}}}, "text.format"),
    ],
)
def test_an_engines_rejection_names_the_clients_field(rejecting_server, route, fields, param):
    assert post(rejecting_server, route, **fields).json()["error"]["param"] == param


def test_namespace_descriptions_and_input_examples_reach_the_prompt(agent_sim):
    def count_responses_tokens(tool):
        return post(agent_sim, RESPONSES, tools=[tool]).json()["usage"]["input_tokens"]

    def count_messages_tokens(tool):
        body = {"messages": HELLO, "tools": [tool]}
        return agent_sim.http.post(f"{MESSAGES}/count_tokens", json=body).json()["input_tokens"]

    described = NAMESPACE | {"description": "All about it."}
    assert count_responses_tokens(described) > count_responses_tokens(NAMESPACE)
    assert count_messages_tokens(
        TOOL | {"input_examples": [{"city": "Oslo"}]}
    ) > count_messages_tokens(TOOL)


def test_tool_choice_may_leave_out_an_unambiguous_namespace(agent_sim):
    choice = {"type": "function", "name": "get_weather"}
    call = post(agent_sim, RESPONSES, tools=[NAMESPACE], tool_choice=choice).json()["output"][-1]
    assert (call["namespace"], call["name"]) == ("sky", "get_weather")


def test_a_malformed_call_is_never_shown_as_complete(agent_sim):
    reply = script(BROKEN + hermes("get_weather", city="Rome"))
    request = {"model": "red", "tools": [TOOL], "extra_body": reply, **BASES[MESSAGES]}
    with agent_sim.anthropic() as client, client.messages.stream(**request) as stream:
        messages = client.messages.create(**request), stream.get_final_message()
    for message in messages:
        assert [b.input for b in message.content if b.type == "tool_use"] == [{"city": "Rome"}]
        assert '"city": Oslo' in message.content[0].text
    output = post(agent_sim, RESPONSES, tools=[FUNCTION], **reply).json()["output"]
    calls = [item["status"] for item in output if item["type"] == "function_call"]
    assert calls == ["incomplete", "completed"]
