"""Real models' chat templates, rendered by dyn and compared with transformers."""

import copy
import functools
import json

import pytest
import transformers

from dyn_cli.processing.chat.renderer import ChatRenderer
from dyn_cli.processing.chat.template import compile_template
from dyn_cli.processing.model_support import inspect_model_support
from tests.support.chats import CLOCK, WEATHER, call, calls_of, parse_chat, say, tool, typed
from tests.support.data import data_file, template
from tests.support.models import model_dir, read_card
from tests.support.parsing import get_harness

# The tool-call and reasoning formats that dyn must detect in each template.
FORMATS = {
    "deepseekv3": ("deepseek_v3", "qwen3"),
    "gemma3": (None, None),
    "glm4moe": ("glm45", "qwen3"),
    "gptoss": ("openai", "openai_gptoss"),
    "hermes2_pro_tool_use": ("hermes", None),
    "llama3_1": ("llama3_json", None),
    "mistral_nemo": ("mistral", None),
    "qwen2_5": ("hermes", None),
    "qwen3": ("hermes", "qwen3"),
    "qwen3_5_think": ("qwen3_coder", "qwen3"),
}
WITH_TOOLS = [name for name, (tools, _) in FORMATS.items() if tools]
every_template = pytest.mark.parametrize("name", FORMATS)
every_tool_template = pytest.mark.parametrize("name", WITH_TOOLS)

QUESTION, REPLY = say("user", "Weather in Oslo? 雪"), say("assistant", "Cold.")
ARGUMENTS = {"city": 'O"slo\n<é>', "days": 2}
TOOL_CALL = say("assistant", "", tool_calls=[call("get_weather", json.dumps(ARGUMENTS))])
RESULT = say("tool", "Snow.", tool_call_id="abcDEF123")


@functools.cache
def get_card(name):
    return read_card(model_dir(), chat_template=template(name))


@functools.cache
def get_support(name):
    return inspect_model_support(get_card(name))


@functools.cache
def get_renderer(name):
    return ChatRenderer(get_card(name), compile_template)


def render(name, messages, **fields):
    return get_renderer(name).render(parse_chat(messages=messages, **fields))


@pytest.fixture(scope="module")
def reference(model):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)

    def apply(name, messages, tools=None, **options):
        """Render with transformers, with messages in the form that the model's makers document."""
        messages = copy.deepcopy(messages)
        for message in messages:
            for tool_call in message.get("tool_calls", ()):
                if name not in ("deepseekv3", "qwen3"):
                    tool_call["function"]["arguments"] = json.loads(
                        tool_call["function"]["arguments"]
                    )
            if name == "hermes2_pro_tool_use" and message["role"] == "tool":
                message["name"] = "get_weather"
            if name == "gptoss" and "reasoning_content" in message:
                message["thinking"] = message.pop("reasoning_content")
        if name == "hermes2_pro_tool_use":
            tools = tools or []
        options.setdefault("add_generation_prompt", True)
        return tokenizer.apply_chat_template(
            messages, tools, chat_template=template(name), tokenize=False, **options
        )

    return apply


def test_every_template_in_the_test_data_is_covered():
    assert {path.stem for path in data_file("chat-templates").glob("*.jinja")} == FORMATS.keys()


@every_template
@pytest.mark.parametrize(
    "messages",
    [
        pytest.param([QUESTION], id="plain"),
        pytest.param([say("system", "Be brief."), QUESTION, REPLY, QUESTION], id="turns"),
        pytest.param([QUESTION, REPLY | {"reasoning_content": "Hm."}, QUESTION], id="reasoning"),
    ],
)
@pytest.mark.parametrize("kwargs", [{}, {"enable_thinking": False, "reasoning_effort": "low"}])
def test_conversations_render_as_in_transformers(reference, name, messages, kwargs):
    expected = reference(name, messages, **kwargs)
    assert render(name, messages, chat_template_kwargs=kwargs) == expected


@every_tool_template
@pytest.mark.parametrize(
    "messages",
    [
        pytest.param([QUESTION], id="offered"),
        pytest.param([QUESTION, TOOL_CALL, RESULT], id="result"),
        pytest.param([QUESTION, TOOL_CALL | {"reasoning_content": "Hm."}, RESULT], id="reasoning"),
        pytest.param(
            [say("system", "Hi."), QUESTION, TOOL_CALL, RESULT, REPLY, QUESTION], id="later"
        ),
    ],
)
def test_tool_conversations_render_as_in_transformers(reference, name, messages):
    assert render(name, messages, tools=[WEATHER]) == reference(name, messages, [WEATHER])


@every_template
def test_a_continued_message_renders_as_in_transformers(reference, name):
    messages, flags = [QUESTION, REPLY], {"continue_final_message": True}
    expected = reference(name, messages, add_generation_prompt=False, **flags)
    assert render(name, messages, **flags) == expected


@every_template
def test_formats_are_detected(name):
    support = get_support(name)
    assert (support.format.tool_parser, support.format.reasoning_parser) == FORMATS[name]
    assert not support.template_problem


@every_tool_template
def test_the_detected_parser_reads_back_what_the_template_writes(reference, name):
    written = reference(name, [QUESTION, TOOL_CALL], [WEATHER], add_generation_prompt=False)
    turn = written.partition(QUESTION["content"])[2]
    if name == "llama3_1":  # A call has no marker, so it must begin the output.
        turn = turn[turn.index("{") :]
    if name == "gptoss":
        turn = turn[turn.index(" to=") :]
    parsed = get_harness(*FORMATS[name]).parse(turn)
    assert (calls_of(parsed), parsed.finish) == ([("get_weather", ARGUMENTS)], "tool_calls")


@every_template
@pytest.mark.parametrize(
    "messages",
    [
        pytest.param([say("developer", "alpha"), say("user", "beta")], id="developer"),
        pytest.param([say("user", "alpha"), REPLY, say("system", "beta"), QUESTION], id="late"),
        pytest.param([say("system", "alpha"), say("system", "beta"), QUESTION], id="two systems"),
        pytest.param([say("system", "alpha"), say("developer", "beta"), QUESTION], id="both"),
        pytest.param([QUESTION, TOOL_CALL, RESULT | {"content": "alpha beta"}], id="tool result"),
        pytest.param([say("system", "alpha"), say("user", "beta"), TOOL_CALL, RESULT], id="agent"),
        pytest.param([say("system", "alpha beta")], id="system alone"),
    ],
)
def test_nothing_that_a_user_wrote_is_dropped(name, messages):
    prompt = render(name, messages)
    assert (prompt.count("alpha"), prompt.count("beta")) == (1, 1)


@every_template
@pytest.mark.parametrize("role", ["system", "user", "assistant", "tool"])
def test_text_parts_appear_in_order_and_not_as_a_list(name, role):
    parts = [{"type": "text", "text": "alpha"}, {"type": "text", "text": "beta"}]
    messages = {
        "system": [say("system", parts), QUESTION],
        "user": [say("user", parts)],
        "assistant": [QUESTION, say("assistant", parts), QUESTION],
        "tool": [QUESTION, TOOL_CALL, RESULT | {"content": parts}],
    }[role]
    prompt = render(name, messages)
    assert prompt.index("alpha") < prompt.index("beta") <= prompt.index("alpha") + len("alpha\\n")


@every_tool_template
def test_parallel_calls_and_their_results_all_appear(name):
    calls = [
        call("get_weather", '{"city": "alpha"}', "call_" + "1" * 24),
        call("get_weather", '{"city": "beta"}', "2"),
    ]
    results = [say("tool", f"result{n}", tool_call_id=c["id"]) for n, c in enumerate(calls)]
    messages = [QUESTION, say("assistant", None, tool_calls=calls), *results]
    prompt = render(name, messages, tools=[WEATHER])
    assert all(word in prompt for word in ("alpha", "beta", "result0", "result1"))


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "glm4moe", "llama3_1"])
def test_tools_keep_the_clients_order_and_characters(name):
    odd = tool("odd", z=typed("string"), a=typed("string"))
    odd["function"]["description"] = "x<y & it's é"
    prompt = render(name, [QUESTION], tools=[odd])
    assert '"description": "x<y & it\'s é"' in prompt
    assert prompt.index('"z": {') < prompt.index('"a": {')


@every_tool_template
def test_a_tool_needs_no_description_or_parameters(name):
    bare = {"type": "function", "function": {"name": "bare_tool"}}
    assert ("bare_tool" in render(name, [QUESTION], tools=[bare, CLOCK])) == (name != "deepseekv3")


@pytest.mark.parametrize(
    ("name", "written"),
    [
        ("qwen2_5", '"arguments": {"n": 1}'),
        ("qwen3", '"arguments": {"n":1}'),
        ("qwen3_5_think", "<parameter=n>\n1\n</parameter>"),
        ("deepseekv3", '```json\n{"n":1}\n```'),
    ],
)
@pytest.mark.parametrize("as_object", [False, True])
def test_arguments_are_encoded_once_and_keep_their_bytes_where_possible(name, written, as_object):
    assistant = say("assistant", None, tool_calls=[call("f", {"n": 1} if as_object else '{"n":1}')])
    expected = written.replace('"n":1', '"n": 1') if as_object else written
    assert expected in render(name, [QUESTION, assistant, RESULT])


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "glm4moe", "gptoss"])
def test_earlier_reasoning_is_kept_under_either_name(name):
    old, new = (
        render(name, [QUESTION, TOOL_CALL | {key: "Ponder."}, RESULT])
        for key in ("reasoning_content", "reasoning")
    )
    assert old == new
    assert "Ponder." in old


def test_a_template_that_omits_the_tools_is_reported():
    assert get_support("deepseekv3").template_losses == ["the tools' definitions"]
    assert get_support("qwen3").template_losses == []


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "glm4moe"])
def test_with_thinking_off_the_output_is_not_reasoning(name):
    harness = get_harness(*FORMATS[name])
    prompt = render(name, [QUESTION], chat_template_kwargs={"enable_thinking": False})
    parsed = harness.parse("Cold.", prompt=prompt)
    assert (parsed.reasoning, parsed.content) == ("", "Cold.")


def test_a_reasoning_effort_of_none_turns_thinking_off():
    off = render("qwen3", [QUESTION], chat_template_kwargs={"enable_thinking": False})
    assert (
        render("qwen3", [QUESTION], reasoning_effort="none") == off != render("qwen3", [QUESTION])
    )


@pytest.mark.parametrize("name", ["deepseekv3", "qwen3_5_think"])
def test_the_output_starts_as_reasoning_if_the_prompt_opens_the_block(name):
    parsed = get_harness(*FORMATS[name]).parse(
        "Hm.\n</think>\n\nCold.", prompt=render(name, [QUESTION])
    )
    assert (parsed.reasoning, parsed.content) == ("Hm.", "Cold.")
