"""Tool calls and reasoning, from the engine's tokens to the openai client."""

import json

import pytest

from tests.support.chats import CLOCK, WEATHER, hermes, say
from tests.support.server import HELLO

TOOLS = [WEATHER, CLOCK]
TWO_CALLS = f"<think>Hm.</think>One moment.{hermes('get_time')}{hermes('get_weather', city='Oslo')}"


@pytest.fixture(scope="module")
def server(agent_sim):
    return agent_sim


def choice(server, reply, **fields):
    response = server.chat(dyn={"sim": {"reply": reply}}, **fields)
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]


def test_the_formats_are_detected_and_shown(server):
    (model,) = server.http.get("/dyn/status").json()["models"]
    assert (model["tool_call_parser"], model["reasoning_parser"]) == ("hermes", "qwen3")
    assert "Tool-call parser: hermes. Reasoning parser: qwen3." in server.log


@pytest.mark.parametrize("tokens_per_step", [1, 7, 999])
def test_the_clients_accumulator_gets_both_calls(server, tokens_per_step):
    script = {"dyn": {"sim": {"reply": TWO_CALLS, "tokens_per_step": tokens_per_step}}}
    with (
        server.openai() as client,
        client.chat.completions.stream(
            model="", messages=HELLO, tools=TOOLS, extra_body=script
        ) as stream,
    ):
        (answer,) = stream.get_final_completion().choices
    calls = answer.message.tool_calls
    assert [(c.index, c.function.name, json.loads(c.function.arguments)) for c in calls] == [
        (0, "get_time", {}),
        (1, "get_weather", {"city": "Oslo"}),
    ]
    assert calls[0].id != calls[1].id
    assert (answer.message.content, answer.finish_reason) == ("One moment.", "tool_calls")
    assert answer.message.reasoning == answer.message.reasoning_content == "Hm."


def test_an_answer_can_be_sent_back_as_it_came(server):
    message = choice(server, TWO_CALLS, tools=TOOLS)["message"]
    results = [say("tool", "Done.", tool_call_id=call["id"]) for call in message["tool_calls"]]
    body = {"messages": [*HELLO, message, *results], "tools": TOOLS}
    tokens = server.http.post("/tokenize", json=body).json()["tokens"]
    assert TWO_CALLS in server.http.post("/detokenize", json={"tokens": tokens}).json()["prompt"]


def test_a_call_cut_by_max_tokens_finishes_with_length(server):
    answer = choice(server, hermes("get_weather", city="Oslo " * 40), tools=TOOLS, max_tokens=40)
    assert answer["finish_reason"] == "length"
    assert answer["message"]["tool_calls"][0]["function"]["arguments"].startswith('{"city": "Oslo')


@pytest.mark.parametrize("fields", [{}, {"tools": TOOLS, "tool_choice": "none"}])
def test_without_tools_markup_is_content(server, fields):
    answer = choice(server, hermes("get_time"), **fields)
    assert (answer["message"]["content"], answer["finish_reason"]) == (hermes("get_time"), "stop")


def test_parallel_calls_can_be_turned_off(server):
    answer = choice(server, TWO_CALLS, tools=TOOLS, parallel_tool_calls=False)
    assert [call["function"]["name"] for call in answer["message"]["tool_calls"]] == ["get_time"]


@pytest.mark.parametrize(("inside", "content"), [(None, "7 "), (True, "")])
def test_a_request_can_let_stops_match_in_the_reasoning(server, inside, content):
    answer = choice(server, "<think>Q: hm</think>7 Q: more", stop="Q:", stop_in_reasoning=inside)
    assert answer["message"]["content"] == content


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"tools": TOOLS, "tool_choice": "any"}, "tool_choice must be"),
        ({"tools": [{"type": "function"}]}, "tools[0] must look like"),
        ({"messages": [say("user", [{"type": "image_url", "image_url": {}}])]}, "Images, audio"),
        ({"messages": [say("user", [{"type": "input_audio"}])]}, "Images, audio"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "cannot both"),
        ({"chat_template_kwargs": {"tools": []}}, "as a field of the request"),
    ],
)
def test_what_cannot_be_served_is_a_400(server, fields, message):
    response = server.chat(**fields)
    assert response.status_code == 400
    assert message in response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("begun", "field"), [("<think>So", "reasoning"), ("A <think> is", "content")]
)
def test_a_continued_message_goes_on_where_it_was(server, begun, field):
    messages = [*HELLO, say("assistant", begun)]
    answer = choice(server, " this.", messages=messages, continue_final_message=True)
    assert answer["message"][field] == " this."


def test_tools_for_a_model_without_a_format_are_refused(sim):
    response = sim.chat(tools=TOOLS)
    assert response.status_code == 400
    assert "--tool-call-parser" in response.json()["error"]["message"]
