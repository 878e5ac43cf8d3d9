"""/v1/messages, through the anthropic client."""

import re

import anthropic
import jsonschema
import pydantic
import pytest

from tests.support.chats import CLOCK, WEATHER, hermes, say, script
from tests.support.server import HELLO, wait_until

TOOLS = [
    {"name": f["name"], "description": f["description"], "input_schema": f["parameters"]}
    for f in (CLOCK["function"], WEATHER["function"])
]
BASE = {"model": "red", "max_tokens": 500, "messages": HELLO}
REPLY = f"<think>Let me see.</think>Wait.{hermes('get_time')}{hermes('get_weather', city='Oslo')}"


@pytest.fixture(scope="module")
def client(agent_sim):
    with agent_sim.anthropic() as client:
        yield client


@pytest.fixture(params=["whole", "streamed"])
def ask(client, request):
    def streamed(**fields):
        with client.messages.stream(**fields) as stream:
            return stream.get_final_message()

    send = client.messages.create if request.param == "whole" else streamed
    return lambda reply=None, **fields: send(
        **BASE | fields, extra_body=None if reply is None else script(reply)
    )


def test_thinking_text_and_calls_are_separate_blocks(ask):
    message = ask(REPLY, tools=TOOLS, thinking={"type": "enabled", "budget_tokens": 1024})
    thought, text, first, second = message.content
    assert (thought.thinking, bool(thought.signature), text.text) == ("Let me see.", True, "Wait.")
    assert (first.input, second.name, second.input) == ({}, "get_weather", {"city": "Oslo"})
    assert first.id != second.id
    assert message.stop_reason == "tool_use"


def test_omitted_thinking_has_no_text_and_yet_returns_to_the_model(ask, client):
    def count_next_prompt(display):
        thinking = {"type": "adaptive", "display": display}
        content = ask("<think>Snø, I think.</think>Yes.", thinking=thinking).content
        messages = [*HELLO, say("assistant", content), *HELLO]
        count = client.messages.count_tokens(model="red", messages=messages).input_tokens
        return content[0].thinking, count

    text, count = count_next_prompt("summarized")
    assert (text, count_next_prompt("omitted")) == ("Snø, I think.", ("", count))


def test_loading_a_deferred_tool_keeps_the_cached_prefix(ask, request):
    search, deferred = TOOLS[0], TOOLS[1] | {"defer_loading": True}
    messages = [say("user", f"{request.node.name} " * 9)]
    first = ask(hermes("get_time"), messages=messages, tools=[search])
    reference = {"type": "tool_reference", "tool_name": "get_weather"}
    result = {"type": "tool_result", "tool_use_id": first.content[0].id, "content": [reference]}
    messages += [say("assistant", first.content), say("user", [result])]
    forced = {"type": "tool", "name": "get_weather"}
    second = ask(messages=messages, tools=[deferred, search], tool_choice=forced)
    first_prompt = first.usage.input_tokens + first.usage.cache_read_input_tokens
    assert second.usage.cache_read_input_tokens >= first_prompt // 16 * 16
    assert second.content[-1].name == "get_weather"
    jsonschema.validate(second.content[-1].input, deferred["input_schema"])


def test_a_hosted_tool_is_left_out_and_logged_once(client, agent_sim):
    def count(tools):
        return client.messages.count_tokens(model="red", messages=HELLO, tools=tools).input_tokens

    hosted = ({"type": f"web_fetch_{date}", "name": "web_fetch"} for date in (20250910, 20260209))
    assert [count([tool, *TOOLS]) for tool in hosted] == [count(TOOLS)] * 2
    wait_until(lambda: "not offered web_fetch" in agent_sim.log)
    assert agent_sim.log.count("not offered web_fetch") == 1


@pytest.mark.parametrize(
    ("fields", "text", "reason", "sequence"),
    [
        ({}, "go END on", "end_turn", None),
        ({"stop_sequences": ["x", "END"]}, "go ", "stop_sequence", "END"),
        ({"max_tokens": 1}, "go", "max_tokens", None),
    ],
)
def test_stop_reason_says_why_the_message_ended(ask, fields, text, reason, sequence):
    message = ask("go END on", **fields)
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == (
        text,
        reason,
        sequence,
    )


def test_a_max_tokens_beyond_the_context_ends_with_the_context(ask):
    message = ask("word " * 3000, max_tokens=4000)
    assert message.stop_reason == "model_context_window_exceeded"


@pytest.mark.parametrize("choice", [{"type": "any"}, {"type": "tool", "name": "get_time"}])
def test_tool_choice_can_force_a_call(ask, choice):
    message = ask(tools=TOOLS[:1], tool_choice=choice | {"disable_parallel_tool_use": True})
    assert (message.content[-1].name, message.stop_reason) == ("get_time", "tool_use")


def test_output_format_constrains_the_message(client):
    class Mood(pydantic.BaseModel):
        happy: bool

    assert isinstance(client.messages.parse(**BASE, output_format=Mood).parsed_output, Mood)


def test_claude_codes_changing_billing_header_does_not_defeat_the_cache(ask, client, request):
    """Claude Code also puts entries with the role `system` among the messages."""

    def conversation(header):
        blocks = [f"x-anthropic-billing-header: cch={header};", f"{request.node.name} " * 9]
        system = [
            {"type": "text", "text": t, "cache_control": {"type": "ephemeral"}} for t in blocks
        ]
        return {"system": system, "messages": [*HELLO, say("system", "Mind this."), *HELLO]}

    first, second = (ask(**conversation(header)).usage for header in ("1a", "2b"))
    total = client.messages.count_tokens(model="red", **conversation("3c")).input_tokens
    assert first.input_tokens + first.cache_read_input_tokens == total
    assert (second.cache_read_input_tokens, second.input_tokens) == (
        (total - 1) // 16 * 16,
        (total - 1) % 16 + 1,
    )


def test_a_final_assistant_message_is_continued(client):
    def count(messages):
        return client.messages.count_tokens(model="red", messages=messages).input_tokens

    assert count([*HELLO, say("assistant", "The")]) == count(HELLO) + 1


def test_the_client_can_list_models(client):
    assert [(m.display_name, m.lifecycle) for m in client.models.list()] == [("red", "active")]


@pytest.mark.parametrize(
    ("fields", "kind", "message"),
    [
        ({"model": "claude"}, "not_found_error", "Use one of: red"),
        (
            {"messages": [say("user", "word " * 3000)]},
            "invalid_request_error",
            "^prompt is too long",
        ),
        ({"messages": [say("user", [{"type": "image"}])]}, "invalid_request_error", "'image'"),
        (
            {
                "tools": [{"type": "web_search_20250305", "name": "w"}],
                "tool_choice": {"type": "tool", "name": "w"},
            },
            "invalid_request_error",
            "dyn runs no tools itself",
        ),
    ],
)
def test_errors_have_anthropics_format(ask, fields, kind, message):
    with pytest.raises(anthropic.APIStatusError) as rejected:
        ask(**fields)
    body = rejected.value.body
    assert (body["type"], body["error"]["type"]) == ("error", kind)
    assert re.search(message, body["error"]["message"])
