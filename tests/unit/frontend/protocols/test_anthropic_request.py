"""What the Messages API makes of thinking, deferred tools and the other fields of its SDK."""

import json

import pytest
from anthropic.types import beta
from anthropic.types.beta.message_create_params import MessageCreateParamsStreaming
from msgspec.structs import replace

from dyn_cli.core.errors import InvalidRequest
from dyn_cli.frontend.protocols.anthropic.request import parse_messages_request
from dyn_cli.frontend.protocols.anthropic.signature import encode_signature
from dyn_cli.frontend.protocols.common.fields import FieldValidator
from tests.support.chats import API_SETTINGS, say, script
from tests.support.data import template
from tests.support.in_process import InProcessServer
from tests.support.models import read_card
from tests.support.server import HELLO

SCHEMA = {"type": "object", "properties": {"days": {"type": "integer"}, "zip": {"type": "string"}}}
SEARCH = {"name": "search", "input_schema": {"type": "object"}}
FORECAST = {"name": "forecast", "input_schema": SCHEMA, "defer_loading": True}
HOSTED_SEARCH = {"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"}
REFERENCE = {"type": "tool_reference", "tool_name": "forecast"}
SIGNATURE = encode_signature("Snø.")


def parse(*, strict=True, **fields):
    fields = {"messages": HELLO} | fields
    return parse_messages_request(fields, FieldValidator(strict=strict), API_SETTINGS)[1]


def parse_chat(**fields):
    return parse(**fields).sources[0]


def list_names(definitions):
    return [tool["function"]["name"] for tool in definitions]


def search_turn(*found):
    use = {"type": "tool_use", "id": "1", "name": "search", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": list(found)}
    return [*HELLO, say("assistant", [use]), say("user", [result])]


def list_callable_tools(**fields):
    return list(parse(tool_choice={"type": "any"}, **fields).structured_outputs.calls.schemas)


@pytest.mark.parametrize(
    ("text", "signature", "reasoning"),
    [
        ("", SIGNATURE, "Snø."),
        ("Shown.", SIGNATURE, "Shown."),
        ("", SIGNATURE[:-4], ""),
        ("", SIGNATURE[:-5] + "A" + SIGNATURE[-4:], ""),
        *(("", other, "") for other in ("unsigned", "EqQBCkYIBRgCKkA=", "雪", "", None, 1)),
    ],
)
def test_only_an_intact_signature_of_dyns_own_gives_thinking(text, signature, reasoning):
    block = {"type": "thinking", "thinking": text, "signature": signature}
    chat = parse_chat(messages=[say("assistant", [block]), *HELLO])
    assert chat.messages[0]["reasoning_content"] == reasoning


@pytest.mark.parametrize(
    ("messages", "thinks"), [(HELLO, False), ([*search_turn(), say("system", "Mind this.")], True)]
)
def test_between_tools_thinks_only_after_a_tool_result(messages, thinks):
    chat = parse_chat(messages=messages, thinking={"type": "between_tools"})
    assert chat.template_kwargs == {"enable_thinking": thinks}


def test_a_deferred_tool_is_defined_once_where_it_is_loaded():
    chat = parse_chat(tools=[FORECAST, SEARCH], messages=search_turn(REFERENCE, REFERENCE))
    first, second = (part["text"] for part in chat.messages[-1]["content"])
    assert (list_names(chat.tools), second) == (["search"], "forecast")
    definition = {"type": "function", "function": {"name": "forecast", "parameters": SCHEMA}}
    assert json.loads(first.splitlines()[-1]) == definition


def test_a_forced_call_chooses_among_the_tools_that_are_loaded():
    tools = [FORECAST, SEARCH]
    assert list_callable_tools(tools=tools) == ["search"]
    loaded = search_turn(REFERENCE)
    assert list_callable_tools(tools=tools, messages=loaded) == ["search", "forecast"]


def test_a_reference_to_a_tool_that_is_gone_gives_its_name():
    assert parse_chat(messages=search_turn(REFERENCE)).messages[-1]["content"] == "forecast"


@pytest.mark.parametrize(
    "fields",
    [
        {"tools": [SEARCH, FORECAST], "tool_choice": {"type": "tool", "name": "forecast"}},
        {"tools": [SEARCH, FORECAST, HOSTED_SEARCH]},
    ],
)
def test_a_deferred_tool_that_nothing_else_would_show_is_listed(fields):
    assert list_names(parse_chat(strict=False, **fields).tools) == ["search", "forecast"]


def test_a_system_message_can_add_and_remove_tools():
    changes = [
        {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": FORECAST}},
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "search"}},
    ]
    fields = {"tools": [SEARCH], "messages": [*HELLO, say("system", changes)]}
    assert list_callable_tools(**fields) == ["forecast"]
    assert list_names(parse_chat(**fields).tools) == ["search"]
    assert parse_chat(**fields, tool_choice={"type": "none"}).tools == []


def test_a_deferred_tools_arguments_get_the_types_of_its_schema(model):
    card = read_card(model, chat_template=template("qwen3_5_think"))
    values = "<parameter=days>\n2\n</parameter>\n<parameter=zip>\n150\n</parameter>"
    reply = script(f"<tool_call>\n<function=forecast>\n{values}\n</function>\n</tool_call>")
    body = {"tools": [SEARCH, FORECAST], "messages": search_turn(REFERENCE), **reply}
    with InProcessServer(replace(card, tool_parser="qwen3_coder")) as server:
        content = server.http.post("/v1/messages", json=body).json()["content"]
    assert content[-1]["input"] == {"days": 2, "zip": "150"}


def test_a_system_message_can_be_cleared_and_can_set_the_effort():
    old, new = (say("system", text, clear_at="next_user_message") for text in ("Old.", "New."))
    effort = {"role": "system", "output_config": {"effort": "low"}}
    messages = [say("user", "A"), old, effort, say("user", "B"), new]
    chat = parse_chat(messages=messages, output_config={"effort": "high"})
    assert [message["content"] for message in chat.messages] == ["A", "B", "New."]
    assert chat.template_kwargs["reasoning_effort"] == "low"


def edits(**edit):
    return {"context_management": {"edits": [edit]}}


@pytest.mark.parametrize(
    "fields",
    [
        edits(type="clear_thinking_20251015", keep="all"),
        edits(type="clear_thinking_20251015", keep={"type": "all"}),
        {"resumption": {"type": "disabled"}, "fallbacks": "default", "thread": None},
    ],
)
def test_a_value_that_asks_for_nothing_is_accepted(fields):
    assert parse(**fields) == parse()


CITED = {"type": "document", "source": {"type": "text", "data": ""}, "citations": {"enabled": True}}


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"thread": {"type": "continue", "previous_message_id": "1"}}, "thread"),
        ({"compaction": {"type": "summarize"}}, "compaction"),
        ({"resumption": {"type": "enabled"}}, "resumption"),
        ({"fallbacks": [{"model": "other"}]}, "fallbacks"),
        (edits(type="clear_tool_uses_20250919"), "context_management.edits[0]"),
        (edits(type="compact_20260112"), "context_management.edits[0]"),
        (edits(type="clear_thinking_20251015"), "context_management.edits[0]"),
        ({"messages": [say("user", [CITED])]}, "messages[0].content[0].citations"),
        ({"messages": [say("user", "A", clear_at="never")]}, "messages[0].clear_at"),
        ({"messages": [{"role": "user"}]}, "messages[0]"),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, "tools[0]"),
    ],
)
def test_what_dyn_cannot_do_is_rejected_by_name(fields, param):
    with pytest.raises(InvalidRequest) as caught:
        parse(strict=False, **fields)
    assert (caught.value.param, param in str(caught.value)) == (param, True)


def test_strict_fields_reject_a_hosted_tool():
    with pytest.raises(InvalidRequest, match=r"tools\[1\].*--dyn-strict-fields"):
        parse(tools=[SEARCH, HOSTED_SEARCH])


_SENT_AS_HEADERS = {"betas", "user_profile_id", "workspace_id"}


@pytest.mark.parametrize(
    ("sdk_type", "wrap"),
    [
        (MessageCreateParamsStreaming, dict),
        (beta.BetaToolParam, lambda field: {"tools": [SEARCH | field]}),
        (beta.BetaOutputConfigParam, lambda field: {"output_config": field}),
        (beta.BetaToolChoiceToolParam, lambda field: {"tool_choice": field}),
        (beta.BetaContextManagementConfigParam, lambda field: {"context_management": field}),
        (beta.BetaThinkingConfigEnabledParam, lambda f: {"thinking": {"type": "enabled"} | f}),
    ],
)
def test_no_field_of_the_sdk_is_unknown(sdk_type, wrap):
    def find_error(name):
        try:
            parse(**wrap({name: "x"}))
        except InvalidRequest as error:
            return str(error)
        return ""

    names = sdk_type.__annotations__.keys() - _SENT_AS_HEADERS
    assert "is unknown" in find_error("bogus")
    assert [name for name in names if "is unknown" in find_error(name)] == []
