"""/v1/responses, through the openai client."""

import json

import openai
import pytest

from tests.support.chats import CLOCK, WEATHER, hermes, script
from tests.support.constraints import Owner

TOOLS = [{"type": "function", "strict": False, **tool["function"]} for tool in (CLOCK, WEATHER)]
REPLY = f"<think>Let me see.</think>Wait.{hermes('get_time')}{hermes('get_weather', city='Oslo')}"


@pytest.fixture(scope="module")
def client(agent_sim):
    with agent_sim.openai() as client:
        yield client


def summarize_output(response):
    return [
        (item.name, json.loads(item.arguments))
        if item.type == "function_call"
        else (item.type, item.content[0].text)
        for item in response.output
    ]


@pytest.mark.parametrize("tokens_per_step", [1, 999])
def test_the_stream_accumulates_to_the_unstreamed_response(client, tokens_per_step):
    request = {"model": "red", "input": "Hi", "tools": TOOLS}
    request["extra_body"] = script(REPLY, tokens_per_step=tokens_per_step)
    whole = client.responses.create(**request)
    with client.responses.stream(**request) as stream:
        events = list(stream)
        streamed = stream.get_final_response()
    assert summarize_output(whole) == summarize_output(streamed)
    assert summarize_output(whole) == [
        ("reasoning", "Let me see."),
        ("message", "Wait."),
        ("get_time", {}),
        ("get_weather", {"city": "Oslo"}),
    ]
    snapshots = [e.snapshot for e in events if e.type == "response.function_call_arguments.delta"]
    assert snapshots[-1] == '{"city": "Oslo"}'
    done = [e.item.id for e in events if e.type == "response.output_item.done"]
    assert done == [item.id for item in streamed.output]
    assert 0 < whole.usage.output_tokens_details.reasoning_tokens <= whole.usage.output_tokens


def test_text_format_constrains_the_output(client):
    assert isinstance(
        client.responses.parse(model="red", input="Hi", text_format=Owner).output_parsed, Owner
    )


def test_a_response_that_is_cut_off_is_incomplete(client):
    response = client.responses.create(model="red", input="Hi", max_output_tokens=2, top_logprobs=1)
    assert (response.status, response.incomplete_details.reason) == (
        "incomplete",
        "max_output_tokens",
    )
    (item,) = response.output
    assert item.status == "incomplete"
    assert "".join(token.token for token in item.content[0].logprobs) == response.output_text


def test_a_request_like_codexs_gets_a_namespaced_call(client):
    response = client.responses.create(
        model="red",
        instructions="You code.",
        input=[
            {
                "type": "message",
                "role": "developer",
                "content": [{"type": "input_text", "text": "Go."}],
            }
        ],
        tools=[{"type": "namespace", "name": "mcp", "description": "More.", "tools": TOOLS}],
        parallel_tool_calls=False,
        reasoning={"summary": "auto"},
        store=False,
        include=["reasoning.encrypted_content"],
        prompt_cache_key="k",
        extra_body=script(hermes("mcp.get_time")),
    )
    (call,) = response.output
    assert (call.namespace, call.name) == ("mcp", "get_time")


@pytest.mark.parametrize(
    ("fields", "param", "message"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "whole conversation"),
        ({"conversation": "conv_1"}, "conversation", "Use previous_response_id"),
        (
            {"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}},
            "tool_choice",
            "'web_search'.*dyn runs no tools itself",
        ),
        ({"tools": [{"type": "fnuction", "name": "f"}]}, "tools[0]", "'fnuction'"),
        ({"input": [{"type": "item_reference", "id": "x"}]}, "input[0]", "'x' not found"),
        (
            {"input": [{"role": "user", "content": [{"type": "input_image"}]}]},
            "input[0].content[0]",
            "image",
        ),
        ({"input": []}, "input", "input"),
        ({"truncation": "middle"}, "truncation", "'auto', 'disabled'"),
        ({"max_output_tokens": 9999}, "max_output_tokens", "max_output_tokens is 9999"),
        (
            {"text": {"format": {"type": "json_schema", "schema": {"not": {}}}}},
            "text.format",
            "text.format cannot",
        ),
    ],
)
def test_an_invalid_request_is_a_400_that_names_the_field(client, fields, param, message):
    with pytest.raises(openai.BadRequestError, match=message) as rejected:
        client.responses.create(**{"model": "red", "input": "Hi", "stream": True} | fields)
    assert rejected.value.param == param


def test_a_long_prompt_has_the_code_that_agents_look_for(client):
    with pytest.raises(openai.BadRequestError) as rejected:
        client.responses.create(model="red", input="word " * 3000)
    assert rejected.value.code == "context_length_exceeded"


@pytest.mark.parametrize("tokens_per_step", [1, 2, 50])
def test_the_texts_logprobs_leave_out_the_reasoning(client, tokens_per_step):
    reply = script("<think>a b c</think>\n\nx y", tokens_per_step=tokens_per_step)
    response = client.responses.create(model="red", input="Hi", top_logprobs=1, extra_body=reply)
    assert [entry.token for entry in response.output[-1].content[0].logprobs] == ["x", " y"]
