"""Tool calls and reasoning, from the engine's tokens to the openai client."""

import json

import pytest

from tests.support.chats import CLOCK, WEATHER, hermes, say
from tests.support.server import HELLO

TOOLS = [WEATHER, CLOCK]
TWO_CALLS = f"<think>Hm.</think>One moment.{hermes('get_time')}{hermes('get_weather', city='Oslo')}"


def generate_choice(server, reply, **fields):
    response = server.chat(dyn={"sim": {"reply": reply}}, **fields)
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]


def test_the_formats_are_detected_and_shown(agent_sim):
    (model,) = agent_sim.http.get("/dyn/status").json()["models"]
    assert (model["tool_call_parser"], model["reasoning_parser"]) == ("hermes", "qwen3")
    assert "Tool-call parser: hermes. Reasoning parser: qwen3." in agent_sim.log


@pytest.mark.parametrize("tokens_per_step", [1, 7, 999])
def test_the_clients_accumulator_gets_both_calls(agent_sim, tokens_per_step):
    script = {"dyn": {"sim": {"reply": TWO_CALLS, "tokens_per_step": tokens_per_step}}}
    with (
        agent_sim.openai() as client,
        client.chat.completions.stream(
            model="", messages=HELLO, tools=TOOLS, extra_body=script
        ) as stream,
    ):
        (choice,) = stream.get_final_completion().choices
    calls = choice.message.tool_calls
    assert [(c.index, c.function.name, json.loads(c.function.arguments)) for c in calls] == [
        (0, "get_time", {}),
        (1, "get_weather", {"city": "Oslo"}),
    ]
    assert calls[0].id != calls[1].id
    assert (choice.message.content, choice.finish_reason) == ("One moment.", "tool_calls")
    assert choice.message.reasoning == choice.message.reasoning_content == "Hm."


def test_a_message_can_be_sent_back_as_it_came(agent_sim):
    message = generate_choice(agent_sim, TWO_CALLS, tools=TOOLS)["message"]
    results = [say("tool", "Done.", tool_call_id=call["id"]) for call in message["tool_calls"]]
    body = {"messages": [*HELLO, message, *results], "tools": TOOLS}
    tokens = agent_sim.http.post("/tokenize", json=body).json()["tokens"]
    assert TWO_CALLS in agent_sim.http.post("/detokenize", json={"tokens": tokens}).json()["prompt"]


def test_a_call_cut_by_max_tokens_finishes_with_length(agent_sim):
    choice = generate_choice(
        agent_sim, hermes("get_weather", city="Oslo " * 40), tools=TOOLS, max_tokens=40
    )
    assert choice["finish_reason"] == "length"
    assert choice["message"]["tool_calls"][0]["function"]["arguments"].startswith('{"city": "Oslo')


@pytest.mark.parametrize("fields", [{}, {"tools": TOOLS, "tool_choice": "none"}])
def test_without_tools_markup_is_content(agent_sim, fields):
    choice = generate_choice(agent_sim, hermes("get_time"), **fields)
    assert (choice["message"]["content"], choice["finish_reason"]) == (hermes("get_time"), "stop")


def test_parallel_calls_can_be_turned_off(agent_sim):
    choice = generate_choice(agent_sim, TWO_CALLS, tools=TOOLS, parallel_tool_calls=False)
    assert [call["function"]["name"] for call in choice["message"]["tool_calls"]] == ["get_time"]


@pytest.mark.parametrize(("inside", "content"), [(None, "7 "), (True, "")])
def test_a_request_can_let_stops_match_in_the_reasoning(agent_sim, inside, content):
    choice = generate_choice(
        agent_sim, "<think>Q: hm</think>7 Q: more", stop="Q:", stop_in_reasoning=inside
    )
    assert choice["message"]["content"] == content


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"tools": TOOLS, "tool_choice": "any"}, "tool_choice must be"),
        ({"tools": [{"type": "function"}]}, "tools[0] must look like"),
        ({"messages": [say("user", [{"type": "image_url", "image_url": {}}])]}, "has no URL"),
        ({"messages": [say("user", [{"type": "input_audio"}])]}, "has no URL"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "cannot both"),
        ({"chat_template_kwargs": {"tools": []}}, "cannot set tools"),
    ],
)
def test_what_cannot_be_served_is_a_400(agent_sim, fields, message):
    response = agent_sim.chat(**fields)
    assert response.status_code == 400
    assert message in response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("begun", "field"), [("<think>So", "reasoning"), ("A <think> is", "content")]
)
def test_a_continued_message_continues_in_the_same_field(agent_sim, begun, field):
    messages = [*HELLO, say("assistant", begun)]
    choice = generate_choice(agent_sim, " this.", messages=messages, continue_final_message=True)
    assert choice["message"][field] == " this."


def test_tools_for_a_model_without_a_format_are_rejected(sim):
    response = sim.chat(tools=TOOLS)
    assert response.status_code == 400
    assert "--tool-call-parser" in response.json()["error"]["message"]
