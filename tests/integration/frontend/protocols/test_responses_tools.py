"""The tools that Codex sends: custom tools, hosted tools, and tools that return pictures."""

import json

import pytest

from tests.support.chats import WEATHER, hermes, say, script
from tests.support.in_process import InProcessServer
from tests.support.openapi import check
from tests.support.server import HELLO, read_typed_events

PATCH = '*** Begin Patch\n+say("雪 😀\\n")\n*** End Patch\n'
GRAMMAR = {"syntax": "lark", "definition": "start: /.+/"}
APPLY_PATCH = {"type": "custom", "name": "apply_patch", "description": "Edits files."}
FUNCTION = {"type": "function", **WEATHER["function"]}
IMAGE = {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}


@pytest.fixture(scope="module")
def server(agent_card):
    with InProcessServer(agent_card) as server:
        yield server


def create(server, **fields):
    return server.http.post("/v1/responses", json={"input": "Hi"} | fields)


@pytest.mark.parametrize("tokens_per_step", [1, 3, 999])
@pytest.mark.parametrize("parameter", ["input", "patch"])
def test_a_custom_tools_call_has_raw_text(server, parameter, tokens_per_step):
    reply = hermes("apply_patch", **{parameter: PATCH}) + hermes("get_weather", city="Oslo")
    fields = {"tools": [APPLY_PATCH, FUNCTION], **script(reply, tokens_per_step=tokens_per_step)}
    whole = check(create(server, **fields).json(), "Response")
    events = read_typed_events(create(server, stream=True, **fields))
    for event in events:
        check(event, "ResponseStreamEvent")
    done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    for custom, function in (whole["output"], done, events[-1]["response"]["output"]):
        assert (custom["type"], custom["name"]) == ("custom_tool_call", "apply_patch")
        assert (custom["input"], json.loads(function["arguments"])) == (PATCH, {"city": "Oslo"})
    *deltas, last = (event for event in events if "custom_tool_call_input" in event["type"])
    assert "".join(event["delta"] for event in deltas) == last["input"] == PATCH
    assert len(deltas) > 1 or (parameter, tokens_per_step) != ("input", 1)


def test_the_model_sees_a_function_with_the_grammar_and_its_own_earlier_call(server, prompts):
    tools = [APPLY_PATCH | {"format": {"type": "grammar", **GRAMMAR}}]
    reply = hermes("apply_patch", input="a\nb")
    (call,) = create(server, tools=tools, **script(reply)).json()["output"]
    result = {"type": "custom_tool_call_output", "call_id": call["call_id"], "output": "Done."}
    create(server, tools=tools, input=[*HELLO, call, result])
    function = json.loads(prompts[-1].splitlines()[1])["function"]
    assert function["description"].endswith("match this lark grammar:\nstart: /.+/")
    assert function["parameters"]["required"] == ["input"]
    assert f"{reply}<|im_end|>\n<|im_start|>tool\nDone." in prompts[-1]
    assert server.log.count("grammar is shown to the model, but is not enforced") == 1


@pytest.mark.parametrize(
    "choice",
    [
        {"type": "custom", "name": "apply_patch"},
        {"type": "allowed_tools", "mode": "required", "tools": [APPLY_PATCH]},
    ],
)
def test_tool_choice_can_force_a_custom_tool_in_a_namespace(agent_sim, choice):
    tools = [{"type": "namespace", "name": "files", "tools": [FUNCTION, APPLY_PATCH]}]
    response = create(agent_sim, tools=tools, tool_choice=choice, parallel_tool_calls=False)
    call = check(response.json(), "Response")["output"][-1]
    assert (call["type"], call["status"]) == ("custom_tool_call", "completed")
    assert (call["namespace"], call["name"]) == ("files", "apply_patch")


@pytest.mark.parametrize("parameter", ["input", "patch"])
def test_chat_completions_take_custom_tools_too(server, prompts, parameter):
    custom = {"name": "apply_patch", "format": {"type": "grammar", "grammar": GRAMMAR}}
    reply = hermes("apply_patch", **{parameter: PATCH}) + hermes("get_weather", city="Oslo")
    fields = {"tools": [{"type": "custom", "custom": custom}, WEATHER], **script(reply)}
    body = check(server.chat(**fields).json(), "CreateChatCompletionResponse")
    first, second = body["choices"][0]["message"]["tool_calls"]
    assert first["custom"] == {"name": "apply_patch", "input": PATCH}
    assert second["function"] == {"name": "get_weather", "arguments": '{"city": "Oslo"}'}
    assert "start: /.+/" in prompts[-1]
    with server.stream(**fields) as events:
        *chunks, _ = events
    calls = [call for c in chunks for call in c["choices"][0]["delta"].get("tool_calls", [])]
    assert "".join(call["custom"]["input"] for call in calls if call["index"] == 0) == PATCH


def test_a_chat_completions_tool_choice_can_force_a_custom_tool(agent_sim):
    tool = {"type": "custom", "custom": {"name": "apply_patch"}}
    (choice,) = agent_sim.chat(tools=[WEATHER, tool], tool_choice=tool).json()["choices"]
    (call,) = choice["message"]["tool_calls"]
    assert (call["custom"]["name"], choice["finish_reason"]) == ("apply_patch", "stop")


def test_hosted_tools_and_their_past_calls_are_left_out_and_logged_once(server, prompts):
    create(server, tools=[FUNCTION], input=HELLO)
    search = {"type": "web_search_call", "id": "ws_1", "status": "completed"}
    for hosted in ("web_search", "web_search_preview"):
        response = create(server, tools=[{"type": hosted}, FUNCTION], input=[search, *HELLO])
        assert [tool["name"] for tool in response.json()["tools"]] == ["get_weather"]
    assert len(set(prompts)) == 1
    assert server.log.count("the model is not offered web_search") == 1


@pytest.mark.parametrize("call_type", ["function_call", "custom_tool_call"])
def test_a_picture_in_the_history_or_in_a_tools_output_becomes_a_note(server, prompts, call_type):
    items = [
        say("user", [IMAGE]),
        {"type": call_type, "call_id": "c", "name": "view_image", "input": "a.png"},
        {"type": f"{call_type}_output", "call_id": "c", "output": [IMAGE]},
        say("user", [{"type": "input_file", "filename": "a.pdf", "file_id": "file_1"}]),
    ]
    previous_id = create(server, input=items).json()["id"]
    assert prompts[-1].count("[Omitted: image.") == 2
    assert "[Omitted: file a.pdf." in prompts[-1]
    new_picture = create(server, input=[say("user", [IMAGE])], previous_response_id=previous_id)
    assert new_picture.json()["error"]["param"] == "input[0].content[0]"
