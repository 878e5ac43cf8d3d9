"""Each API's parser, called directly: what it builds, and which field its errors name."""

import pytest

from dyn_cli.core.errors import InvalidRequest
from dyn_cli.frontend.protocols.anthropic.request import parse_messages_request
from dyn_cli.frontend.protocols.common.fields import FieldValidator
from dyn_cli.frontend.protocols.lmi.request import parse_lmi_request, read_payload
from dyn_cli.frontend.protocols.openai.request import parse_chat_request, parse_completion_request
from dyn_cli.processing.preprocessor import default_preprocessor
from tests.support.chats import API_SETTINGS, CLOCK, WEATHER, call, parse_unstored_response, say
from tests.support.conversations import CHAT, MESSAGES, RESPONSES
from tests.support.data import template
from tests.support.models import read_card
from tests.support.server import HELLO


def make_parser(parse, **required):
    """Return a function from a body's further fields to its `GenerationRequest`."""
    return lambda **fields: parse(required | fields, FieldValidator(strict=True), API_SETTINGS)[1]


def parse_invocation(fields, validator, settings):
    return parse_lmi_request(read_payload(fields, validator), validator, settings)


chat = make_parser(parse_chat_request, messages=HELLO)
completion = make_parser(parse_completion_request, prompt="Hi")
responses = make_parser(parse_unstored_response, input="Hi")
messages = make_parser(parse_messages_request, messages=HELLO)
invocation = make_parser(parse_invocation, inputs="Hi")


def assert_rejected(parse, fields, param, words):
    with pytest.raises(InvalidRequest) as caught:
        parse(**fields)
    assert caught.value.param == param
    assert words in str(caught.value)


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "gptoss", "mistral_nemo", "glm4moe"])
def test_one_conversation_has_the_same_prompt_in_every_api(model, name):
    preprocessor = default_preprocessor(read_card(model, chat_template=template(name)))
    requests = chat(**CHAT), responses(**RESPONSES), messages(**MESSAGES)
    first, *others = (preprocessor.encode(request.sources[0]).token_ids for request in requests)
    assert others == [first, first]
    assert "Snow." in preprocessor.decode(first)


def test_instructions_and_a_developer_item_become_one_leading_system_message(model):
    preprocessor = default_preprocessor(read_card(model, chat_template=template("qwen3_5_think")))
    request = responses(instructions="One.", input=[say("developer", "Two."), *HELLO])
    text = preprocessor.decode(preprocessor.encode(request.sources[0]).token_ids)
    assert text.startswith("<|im_start|>system\nOne.\n\nTwo.<|im_end|>\n<|im_start|>user")


@pytest.mark.parametrize(
    ("parameters", "sampling"),
    [
        ({}, {"temperature": 0, "top_p": 1}),
        ({"temperature": 0.5}, {"temperature": 0.5}),
        ({"temperature": 0.5, "do_sample": False}, {"temperature": 0}),
        ({"do_sample": True, "seed": 0, "top_k": 5}, {"temperature": 1, "seed": 0, "top_k": 5}),
        (
            {"seed": "7", "ignore_eos_token": True, "min_length": 2},
            {"seed": 7, "ignore_eos": True, "min_tokens": 2},
        ),
    ],
)
def test_lmi_parameters_become_sampling_fields(parameters, sampling):
    assert invocation(parameters=parameters).sampling.items() >= sampling.items()


def test_tool_choice_none_hides_the_tools_in_every_api():
    requests = (
        chat(**CHAT, tool_choice="none"),
        responses(**RESPONSES, tool_choice="none"),
        messages(**MESSAGES, tool_choice={"type": "none"}),
    )
    assert [request.sources[0].tools for request in requests] == [[], [], []]


def test_a_forced_call_has_the_same_constraint_in_every_api():
    name = "get_weather"
    first, *others = (
        chat(**CHAT, tool_choice={"type": "function", "function": {"name": name}}),
        responses(**RESPONSES, tool_choice={"type": "function", "name": name}),
        messages(**MESSAGES, tool_choice={"type": "tool", "name": name}),
    )
    assert first.structured_outputs.calls.required
    assert [other.structured_outputs for other in others] == [first.structured_outputs] * 2


@pytest.mark.parametrize(
    ("parse", "fields", "path"),
    [
        (chat, {"stream_options": {"include_usge": 1}}, "stream_options.include_usge"),
        (responses, {"text": {"fromat": 1}}, "text.fromat"),
        (responses, {"reasoning": {"efort": 1}}, "reasoning.efort"),
        (responses, {"include": ["bogus"]}, "include.bogus"),
        (messages, {"output_config": {"fromat": 1}}, "output_config.fromat"),
    ],
)
def test_strict_fields_reach_nested_objects(parse, fields, path):
    assert_rejected(parse, fields, path, f"'{path}' is unknown")


def test_strict_fields_allow_what_codex_sends():
    include = ["reasoning.encrypted_content"]
    assert responses(text={"verbosity": "low"}, reasoning={"summary": "auto"}, include=include)


def openai_tool(**function):
    return {"type": "function", "function": function}


def allowed_tools(*tools):
    return {"mode": "auto", "tools": list(tools)}


IMAGE_AFTER_TEXT = [{"type": "text", "text": "See"}, {"type": "image_url"}]


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"tools": [CLOCK, WEATHER, CLOCK]}, "tools[2]", "Rename tools[2]"),
        ({"tools": [CLOCK, openai_tool(name="")]}, "tools[1]", "empty name"),
        (
            {"tools": [CLOCK, openai_tool(name="f", parameters="x")]},
            "tools[1].function.parameters",
            "must be an object",
        ),
        (
            {"tools": [CLOCK, openai_tool(name="a b")], "tool_choice": "required"},
            "tools[1]",
            "only letters",
        ),
        ({"tool_choice": "any"}, "tool_choice", '{"type": "function", "function": {"name"'),
        (
            {"tool_choice": {"type": "allowed_tools", "allowed_tools": allowed_tools(CLOCK, 1)}},
            "tool_choice.allowed_tools.tools[1]",
            "a function with a name",
        ),
        ({"messages": [say("user", IMAGE_AFTER_TEXT)]}, "messages[0].content[1]", "'image_url'"),
        ({"messages": [say("user", [{"type": "text"}])]}, "messages[0].content[0]", "a string in"),
        ({"messages": [say("user", "", audio={})]}, "messages[0].audio", "not supported"),
        ({"messages": [say("user", "", reasoning=1)]}, "messages[0].reasoning", "a string"),
        ({"messages": [say("user", "", name=2**64)]}, "messages[0].name", "more than 64 bits"),
        ({"messages": [say("user", "", tool_calls=[1])]}, "messages[0]", "role is assistant"),
        (
            {"messages": [*HELLO, say("assistant", "", tool_calls=[call("f", "{}"), {}])]},
            "messages[1].tool_calls[1]",
            "a function with a name",
        ),
        (
            {"response_format": {"type": "text", "schema": {"const": 1}}},
            "response_format",
            "cannot be text",
        ),
    ],
)
def test_a_chat_error_names_the_clients_field(fields, param, words):
    assert_rejected(chat, fields, param, words)


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"prompt": [[1], [2, -1]]}, "prompt[1][1]", "Expected int >= 0"),
        ({"echo": True, "prompt_logprobs": 2}, "prompt_logprobs", "With echo"),
        ({"dyn": {"dp_rank": "a"}}, "dyn.dp_rank", "Expected int"),
        ({"max_new_tokens": 1}, "max_new_tokens", "Use max_tokens"),
    ],
)
def test_a_completion_error_names_the_clients_field(fields, param, words):
    assert_rejected(completion, fields, param, words)


def function(name, **fields):
    return {"type": "function", "name": name, **fields}


NAMESPACE = {"type": "namespace", "name": "n", "tools": [function("a"), function("b")]}


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"tools": [NAMESPACE, function("f", parameters="x")]}, "tools[1].parameters", "an object"),
        ({"tools": [NAMESPACE, function("n.b")]}, "tools[1]", "Rename tools[1]"),
        (
            {"tools": [function("f"), NAMESPACE | {"tools": [function("a", parameters=1)]}]},
            "tools[1].tools[0].parameters",
            "must be an object",
        ),
        (
            {
                "tools": [NAMESPACE, function("f", parameters={"type": "array"})],
                "tool_choice": "required",
            },
            "tools[1].parameters",
            "of type object",
        ),
        ({"tool_choice": "any"}, "tool_choice", '{"type": "function", "name": "..."}'),
        ({"tool_choice": openai_tool(name="f")}, "tool_choice", "a name beside its type"),
        ({"tool_choice": {"type": "allowed_tools"}}, "tool_choice", "a mode of auto or required"),
        (
            {"tool_choice": {"type": "allowed_tools", **allowed_tools(function("a"), CLOCK)}},
            "tool_choice.tools[1]",
            "a name beside its type",
        ),
        (
            {"instructions": "Hi.", "input": [*HELLO, say("user", IMAGE_AFTER_TEXT)]},
            "input[1].content[1]",
            "'image_url'",
        ),
        ({"input": [{"type": "reasoning", "summary": [1]}]}, "input[0].summary[0]", "no type"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format", "a schema beside its type"),
        (
            {"text": {"format": {"type": "json_object"}}, "guided_regex": "a"},
            "guided_regex",
            "text.format and guided_regex",
        ),
        ({"top_logprobs": -1}, "top_logprobs", "Expected int >= 0"),
    ],
)
def test_a_responses_error_names_the_clients_field(fields, param, words):
    assert_rejected(responses, fields, param, words)


TOOL = {"name": "f", "input_schema": {"type": "object"}}
TOOL_USE = {"type": "tool_use", "id": "1", "name": "f", "input": {}}
TOOL_RESULT = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "text"}]}


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"tools": [TOOL, TOOL]}, "tools[1]", "Rename tools[1]"),
        (
            {"tools": [TOOL, TOOL | {"allowed_callers": ["code"]}]},
            "tools[1].allowed_callers",
            "not supported",
        ),
        (
            {"tools": [TOOL | {"input_schema": {"type": "array"}}], "tool_choice": {"type": "any"}},
            "tools[0].input_schema",
            "of type object",
        ),
        ({"tool_choice": {"type": "tool"}}, "tool_choice", "of type tool needs a name"),
        (
            {"system": "Hi.", "messages": [say("user", [TOOL_RESULT])]},
            "messages[0].content[0].content[0]",
            "a string in text",
        ),
        (
            {"system": "Hi.", "messages": [*HELLO, say("assistant", [TOOL_USE])]},
            "messages[1]",
            "has a tool_use block",
        ),
        (
            {"output_format": {"type": "json_schema", "schema": {"const": 2**64}}},
            "output_format",
            "more than 64 bits",
        ),
    ],
)
def test_a_messages_error_names_the_clients_field(fields, param, words):
    assert_rejected(messages, fields, param, words)


@pytest.mark.parametrize(
    ("parameters", "param", "words"),
    [
        ({"stop_sequences": ["a", 1]}, "stop_sequences[1]", "Expected str"),
        ({"max_new_tokens": "a"}, "max_new_tokens", "Expected int"),
        ({"adapter_id": 1}, "adapter_id", "Expected str"),
        ({"top_n_tokens": -1}, "top_n_tokens", "Expected int >= 0"),
        ({"min_new_tokens": 1, "min_length": 2}, "min_length", "min_length and min_new_tokens"),
        ({"grammar": {"type": "regex", "value": 1}}, "grammar.value", "Expected str"),
        ({"grammar": {"type": "json", "value": 1}}, "grammar.value", "a JSON schema"),
        ({"grammar": {"type": "json", "value": "{"}}, "grammar.value", "not valid JSON"),
    ],
)
def test_an_lmi_error_names_the_clients_parameter(parameters, param, words):
    assert_rejected(invocation, {"parameters": parameters}, param, words)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"inputs": ["a", "b"]}, "one string as inputs"),
        ({"parameters": {"decoder_input_details": True}}, "decoder_input_details cannot"),
        ({"parameters": {"prompt_logprobs": 1}}, "prompt_logprobs cannot"),
    ],
)
def test_lmi_names_what_cannot_be_streamed(fields, words):
    assert_rejected(invocation, fields | {"stream": True}, "stream", words)


def test_a_document_does_not_run_into_the_text_after_it():
    document = {"type": "input_file", "filename": "a.txt", "file_data": "dG90YWwgMTI="}
    content = [document, {"type": "input_text", "text": "4 questions"}]
    (message,) = responses(input=[{"role": "user", "content": content}]).sources[0].messages
    assert "".join(part["text"] for part in message["content"]) == "a.txt\ntotal 12\n4 questions"


def test_only_strict_fields_reject_a_past_item_of_an_unknown_type():
    question = {"role": "user", "content": "Hi"}
    with pytest.raises(InvalidRequest, match=r"input\[0\], or start dyn without --dyn-strict"):
        responses(input=[{"type": "agent_message", "text": "Done."}, question])
