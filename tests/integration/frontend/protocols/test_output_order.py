"""Text and tool calls reach a client in the order in which the model wrote them."""

import json

import pytest

from dyn_cli.core.request import Delta, ToolCallDelta
from tests.support.chats import WEATHER, hermes, script
from tests.support.in_process import InProcessServer
from tests.support.server import HELLO, read_typed_events

FUNCTION = WEATHER["function"]
OSLO, ROME = {"city": "Oslo"}, {"city": "Rome"}
REPLY = f"One.{hermes('get_weather', **OSLO)}Two.{hermes('get_weather', **ROME)}Three."


def read_messages_output(server, stream, **fields):
    """Return each block's text, or each call's arguments."""
    tools = [{"name": FUNCTION["name"], "input_schema": FUNCTION["parameters"]}]
    request = {"model": "", "messages": HELLO, "max_tokens": 500, "tools": tools}
    with server.anthropic() as client:
        if stream:
            with client.messages.stream(**request, extra_body=fields) as events:
                message = events.get_final_message()
        else:
            message = client.messages.create(**request, extra_body=fields)
    return [block.input if block.type == "tool_use" else block.text for block in message.content]


def read_responses_items(server, stream, **fields):
    body = {"input": "Hi", "tools": [{"type": "function", **FUNCTION}], "stream": stream}
    response = server.http.post("/v1/responses", json=body | fields)
    if not stream:
        return response.json()["output"]
    events = read_typed_events(response)
    return [event["item"] for event in events if event["type"] == "response.output_item.done"]


def read_responses_output(server, stream, **fields):
    """Return each item's text, or each call's arguments."""
    items = read_responses_items(server, stream, **fields)
    assert {item["status"] for item in items} == {"completed"}
    return [
        json.loads(item["arguments"]) if "arguments" in item else item["content"][0]["text"]
        for item in items
    ]


each_api = pytest.mark.parametrize("read_output", [read_messages_output, read_responses_output])
streamed_or_not = pytest.mark.parametrize("stream", [True, False])


@each_api
@streamed_or_not
@pytest.mark.parametrize("tokens_per_step", [1, 7, 999])
def test_the_order_does_not_depend_on_the_size_of_a_step(
    agent_sim, read_output, stream, tokens_per_step
):
    reply = script(REPLY, tokens_per_step=tokens_per_step)
    assert read_output(agent_sim, stream, **reply) == ["One.", OSLO, "Two.", ROME, "Three."]


def test_no_size_of_step_loses_a_streamed_call(agent_sim):
    reply = f"{hermes('get_weather', **OSLO)}Two."
    num_tokens = agent_sim.http.post("/tokenize", json={"prompt": reply}).json()["count"]
    for size in range(1, num_tokens + 1):
        fields = script(reply, tokens_per_step=size)
        assert read_messages_output(agent_sim, True, **fields) == [OSLO, "Two."], size


def test_a_messages_stream_has_a_calls_arguments_as_they_come(agent_sim):
    tools = [{"name": FUNCTION["name"], "input_schema": FUNCTION["parameters"]}]
    reply = script(hermes("get_weather", city="one two three"))
    body = {"messages": HELLO, "tools": tools, "stream": True, **reply}
    events = read_typed_events(agent_sim.http.post("/v1/messages", json=body))
    pieces = [e["delta"]["partial_json"] for e in events if e["type"] == "content_block_delta"]
    assert pieces == ['{"city": "', "one", " two", " three", '"', "}"]


@pytest.mark.parametrize("tokens_per_step", [1, 7, 999])
def test_text_between_calls_has_only_its_own_logprobs(agent_sim, tokens_per_step):
    reply = script(f"Now{hermes('get_weather', **OSLO)} Later", tokens_per_step=tokens_per_step)
    first, _, last = read_responses_items(agent_sim, True, top_logprobs=1, **reply)
    tokens = [[entry["token"] for entry in i["content"][0]["logprobs"]] for i in (first, last)]
    assert tokens == [["Now"], [" Later"]]


class MixedDeltaPostprocessor:
    """A plug-in whose second delta both ends a call and starts text."""

    def begin(self, request):
        return MixedDeltaOutput()


class MixedDeltaOutput:
    def __init__(self):
        self._has_begun = False

    def push(self, token_ids, finish):
        if not self._has_begun:
            self._has_begun = True
            return Delta(token_ids, tool_calls=[ToolCallDelta(0, "get_weather", '{"city": "Os')])
        return Delta(token_ids, "Done.", "tool_calls", tool_calls=[ToolCallDelta(0, None, 'lo"}')])


@pytest.fixture(scope="module")
def plugin_server(agent_card):
    with InProcessServer(agent_card, postprocessor=MixedDeltaPostprocessor()) as server:
        yield server


@each_api
@streamed_or_not
def test_a_plugins_delta_may_end_a_call_and_start_text(plugin_server, read_output, stream):
    assert read_output(plugin_server, stream) == [OSLO, "Done."]
