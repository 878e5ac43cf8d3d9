"""What each dialect does with a client's mistakes, and with a model's."""

import pytest

from tests.support.chats import TOOL_TEMPLATE, WEATHER, hermes, script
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
TOOL = {"name": "get_weather", "input_schema": WEATHER["function"]["parameters"]}
BROKEN = '<tool_call>\n{"name": "get_weather", "arguments": {"city": Oslo}}\n</tool_call>'


def post(server, route, **fields):
    return server.http.post(route, json=BASES[route] | fields)


def refusal(server, route, **fields):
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
        (RESPONSES, {"tools": [FUNCTION, {"type": "web_search"}]}, "tools[1] is of type 'web_s"),
        (RESPONSES, {"tools": [WEATHER]}, "tools[0], of type function, needs a name beside"),
        (RESPONSES, {"input": [{"type": "function_call_output"}]}, "needs a call_id"),
        (MESSAGES, {"stop": ["x"]}, "Use stop_sequences"),
        (MESSAGES, {"n": 2}, "n is not supported"),
        (MESSAGES, {"output_config": {"task_budget": {}}}, "output_config.task_budget is not"),
        (MESSAGES, {"tools": [TOOL | {"allowed_callers": ["code"]}]}, "allowed_callers is not"),
        (MESSAGES, {"system": "word " * 3000}, "tokens > 2047 maximum"),
        (CHAT, {"max_completion_tokens": 99999}, "max_completion_tokens"),
        (CHAT, {"parameters": {"max_new_tokens": 1}}, "Use fields at the top level"),
        (LMI, {"max_new_tokens": 1}, "Use parameters.max_new_tokens"),
        (LMI, {"parameters": {"stream": True}}, "Use stream beside inputs"),
        (LMI, {"parameters": {"min_new_tokens": 50, "max_new_tokens": 5}}, "min_new_tokens"),
        (LMI, {"parameters": {"top_n_tokens": 50}}, "top_n_tokens"),
        (LMI, {"parameters": {"top_n_tokens": 1, "details": False}}, "cannot be off"),
        (LMI, {"parameters": {"stop": ["a"], "stop_sequences": ["b"]}}, "Keep one"),
    ],
)
def test_an_error_speaks_the_clients_dialect(agent_sim, route, fields, words):
    assert words in refusal(agent_sim, route, **fields)


@pytest.mark.slow
def test_strictness_reaches_nested_fields(start_sim):
    with start_sim("--dyn-strict-fields", "--chat-template", TOOL_TEMPLATE) as server:
        server.ready()
        for route, name, inner in (
            (CHAT, "stream_options", "include_usge"),
            (RESPONSES, "text", "fromat"),
            (RESPONSES, "reasoning", "efort"),
            (MESSAGES, "output_config", "fromat"),
        ):
            assert f"'{name}.{inner}' is unknown" in refusal(server, route, **{name: {inner: 1}})
        assert "'include.bogus' is unknown" in refusal(server, RESPONSES, include=["bogus"])
        codex = {"reasoning": {"summary": "auto"}, "include": ["reasoning.encrypted_content"]}
        assert post(server, RESPONSES, text={"verbosity": "low"}, **codex).is_success


def test_what_describes_a_tool_reaches_the_prompt(agent_sim):
    def tokens(route, tool):
        return post(agent_sim, route, tools=[tool]).json()["usage"]["input_tokens"]

    def counted(tool):
        body = {"messages": HELLO, "tools": [tool]}
        return agent_sim.http.post(f"{MESSAGES}/count_tokens", json=body).json()["input_tokens"]

    space = {"type": "namespace", "name": "sky", "tools": [FUNCTION]}
    assert tokens(RESPONSES, space | {"description": "All about it."}) > tokens(RESPONSES, space)
    assert counted(TOOL | {"input_examples": [{"city": "Oslo"}]}) > counted(TOOL)
    choice = {"type": "function", "name": "get_weather"}
    (call,) = post(agent_sim, RESPONSES, tools=[space], tool_choice=choice).json()["output"][-1:]
    assert (call["namespace"], call["name"]) == ("sky", "get_weather")


def test_a_broken_call_is_never_offered_as_a_whole_one(agent_sim):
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


@pytest.mark.parametrize("step", [1, 2, 50])
def test_tokens_do_not_depend_on_the_size_of_a_step(agent_sim, step):
    reply = script("<think>a b c</think>\n\nx y", tokens_per_step=step)
    text = post(agent_sim, RESPONSES, top_logprobs=1, **reply).json()["output"][-1]["content"][0]
    assert [entry["token"] for entry in text["logprobs"]] == ["x", " y"]

    reply = script("a 雪b🦊 c", tokens_per_step=step)
    tokens = post(agent_sim, LMI, parameters={"details": True}, **reply).json()["details"]["tokens"]
    assert [token["text"] for token in tokens if token["text"]] == ["a", " 雪", "b", "🦊", " c"]
