"""Any history that a client can hold renders in full, on real models' chat templates."""

import functools
import random
import re

import pytest
from msgspec.structs import replace

from dyn_cli.processing.chat.renderer import ChatRenderer
from dyn_cli.processing.chat.template import compile_template
from dyn_cli.processing.chat.tool_results import MISSING_RESULT, order_results
from tests.support.chats import WEATHER, call, parse_chat, say, tool
from tests.support.data import data_file
from tests.support.histories import ODD_TOOLS, make_history
from tests.support.models import model_dir, read_card

NUM_HISTORIES = 60
QUESTION = say("user", "Question?")


@functools.cache
def get_renderers():
    paths = sorted(data_file("").glob("*chat-templates/*.jinja"))
    return {path.stem: make_renderer(path.read_text("utf-8")) for path in paths}


@functools.cache
def get_card():
    return read_card(model_dir())


def make_renderer(source):
    return ChatRenderer(replace(get_card(), chat_templates={"default": source}), compile_template)


def render(name, messages, **fields):
    return get_renderers()[name].render(parse_chat(messages=messages, **fields))


def calling(*ids, content=""):
    calls = [call("get_weather", f'{{"city": "city_{id_}"}}', id_) for id_ in ids]
    return say("assistant", content, tool_calls=calls)


def result(call_id, content=None):
    return say("tool", content or f"result_{call_id}", tool_call_id=call_id)


def is_in_order(prompt, *texts):
    return [prompt.index(text) for text in texts] == sorted(map(prompt.index, texts))


def test_every_text_of_a_random_history_is_in_the_prompt_once():
    for name, renderer in get_renderers().items():
        rng = random.Random(name)
        # Harmony's text beside a call is reasoning, which it drops after the next final answer.
        drops_old_remarks = renderer.default_template.capabilities.needs_content_in_reasoning
        for _ in range(NUM_HISTORIES):
            messages, words = make_history(rng)
            if drops_old_remarks:
                remarks = str([m["content"] for m in messages if "tool_calls" in m])
                words = [word for word in words if word not in remarks]
            prompt = render(name, messages, tools=rng.choice([[], [WEATHER]]))
            assert [word for word in words if prompt.count(word) != 1] == [], (name, messages)


def test_every_template_takes_every_tool_schema():
    for name in get_renderers():
        shows_tools = "get_weather" in render(name, [QUESTION], tools=[WEATHER])
        for odd in ODD_TOOLS:
            prompt = render(name, [QUESTION], tools=[WEATHER, odd])
            assert ("odd_tool" in prompt) == shows_tools, (name, odd)


def test_only_the_tool_that_a_template_fails_on_is_simplified_and_its_schema_is_described():
    source = (
        "{% for t in tools or [] %}{% for name, p in t.function.parameters.properties.items() %}"
        "{{ name + ': ' + p.type + ' # ' + p.description }}\n{% endfor %}{% endfor %}"
        "{{ messages[0].content }}"
    )
    nullable = tool("search", limit={"type": ["null", "integer"], "description": "At most."})
    prompt = make_renderer(source).render(
        parse_chat(messages=[QUESTION], tools=[WEATHER, nullable])
    )
    assert prompt.splitlines() == [
        "city: string # A value.",
        "days: integer # A value.",
        'limit: integer # At most. JSON schema: {"type": ["null", "integer"]}',
        "Question?",
    ]


def test_results_appear_in_the_order_of_their_calls():
    for name in get_renderers():
        prompt = render(name, [QUESTION, calling("a", "b"), result("b"), result("a")])
        assert prompt == render(name, [QUESTION, calling("a", "b"), result("a"), result("b")])
        assert is_in_order(prompt, "result_a", "result_b"), name


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        pytest.param("AB y x", "AB y x", id="unknown ids"),
        pytest.param("AB b x a", "AB a b x", id="an extra result"),
        pytest.param("AB b x", "AB x b", id="one unknown id"),
        pytest.param("AB a a", "AB a a", id="a repeated result"),
        pytest.param("AB b", "AB - b", id="first missing"),
        pytest.param("AB a", "AB a", id="last missing"),
        pytest.param("A B b a", "A a B b", id="calls in two messages"),
        pytest.param("AB a user b", "AB a b user", id="a user interrupts"),
        pytest.param("A user assistant a", "A user assistant a", id="a result after the reply"),
        pytest.param("A a AB b a", "A a AB a b", id="ids that each turn reuses"),
    ],
)
def test_results_are_matched_to_calls(given, expected):
    """In the notation, `AB` is a message with the calls a and b, and `a` is a result."""

    def build(word):
        if word == "-":
            return result("a", MISSING_RESULT)
        if word.isupper():
            return calling(*word.lower())
        return result(word) if len(word) == 1 else say(word, "Text.")

    assert order_results(list(map(build, given.split()))) == list(map(build, expected.split()))


@pytest.mark.parametrize(
    "messages",
    [
        pytest.param([say("user", "alpha"), say("user", "beta"), say("user", "gamma")], id="users"),
        pytest.param(
            [QUESTION, say("assistant", "alpha"), say("assistant", "beta"), say("user", "gamma")],
            id="assistants",
        ),
        pytest.param([say("assistant", "alpha beta"), say("user", "gamma")], id="greeting"),
        pytest.param(
            [QUESTION, calling("a", content="alpha"), result("a", "beta"), say("user", "gamma")],
            id="user after result",
        ),
    ],
)
def test_texts_keep_their_order(messages):
    for name in get_renderers():
        prompt = render(name, messages)
        # Gemma 4's own template puts the text beside calls after their results.
        is_moved = "gemma-4" in name and "tool_calls" in messages[1]
        assert is_in_order(
            prompt, *(["beta", "alpha"] if is_moved else ["alpha", "beta"]), "gamma"
        ), name


def test_a_history_that_the_template_takes_is_not_reshaped():
    messages = [say("assistant", "Hi."), QUESTION, QUESTION, result("x"), calling("a"), QUESTION]
    template = get_renderers()["qwen3"].default_template
    assert render("qwen3", messages) == template.render_messages(messages, None, True)


def test_a_reshaped_conversation_extends_its_earlier_prompt():
    messages = [QUESTION, QUESTION, calling("a"), result("a"), QUESTION]
    for name in ("gemma3", "mistralai-Ministral-3-14B-Reasoning-2512"):
        longer = render(name, [*messages, say("assistant", "Cold."), QUESTION, QUESTION])
        assert longer.startswith(render(name, messages))


def test_a_reshaped_conversation_can_be_continued():
    messages = [QUESTION, QUESTION, say("assistant", "One."), say("assistant", "Two")]
    assert render("gemma3", messages, continue_final_message=True).endswith("model\nOne.\n\nTwo")


def test_a_reply_may_hold_markup_that_the_template_rejects():
    unparsed = "<|channel|>analysis<|message|>Hm.<|end|>"
    assert unparsed in render("gptoss", [QUESTION, say("assistant", unparsed), QUESTION])


def test_calls_are_written_as_text_only_if_the_template_has_no_markup_for_them():
    for name, renderer in get_renderers().items():
        template = renderer.default_template
        assert template.capabilities.needs_tool_turns_as_text != (
            "tool_calls" in template.source
        ), name


@pytest.mark.parametrize(
    ("name", "written"),
    [
        ("mistral_nemo", '[/INST]Wait.[TOOL_CALLS][{"name": "get_weather"'),
        ("hermes2_pro_tool_use", 'assistant\nWait.<tool_call>\n{ "arguments": {"city": "city_a"}'),
        ("deepseek-ai-DeepSeek-R1-Distill-Llama-8B", "｜>Wait.<｜tool▁calls▁begin｜>"),  # noqa: RUF001
        ("fireworks-ai-llama-3-firefunction-v2", 'Wait. functools[{"name": "get_weather"'),
        ("CohereForAI-c4ai-command-r7b-12-2024-tool_use", "<|START_THINKING|>Wait.<|END"),
    ],
)
def test_text_beside_calls_is_where_the_model_wrote_it(name, written):
    messages = [QUESTION, calling("a", content="Wait."), result("a")]
    assert written in render(name, messages, tools=[WEATHER])


@pytest.mark.parametrize("name", ["Kimi-K2-Instruct", "Kimi-K2-Thinking", "moonshotai-Kimi-K2"])
def test_a_result_has_the_id_that_the_template_gave_its_call(name):
    messages = [QUESTION, calling("lost"), QUESTION, calling("a", "b"), result("a"), result("b")]
    prompt = render(name, messages)
    for letter in "ab":
        call_id = re.search(rf'(functions\.get_weather:\d)[^:]*: "city_{letter}', prompt)[1]
        assert re.search(rf"Return of {call_id}\W+n?result_{letter}", prompt)


def test_a_template_that_names_a_function_only_by_its_id_gets_ids_with_the_name():
    source = (
        "{% for m in messages %}{{ m.tool_call_id }} {{ m.content }}"
        "{% for c in m.tool_calls %}[{{ c.id }} {{ c.function.arguments }}]{% endfor %}{% endfor %}"
    )
    messages = [QUESTION, calling("a"), result("a"), calling("b"), result("b")]
    prompt = make_renderer(source).render(parse_chat(messages=messages))
    assert prompt.endswith(
        '[functions.get_weather:1 {"city": "city_b"}]functions.get_weather:1 result_b'
    )
