"""The engine's own tokenizer, templating and parsers, compared with dyn's."""

import pytest
from msgspec.structs import replace
from tensorrt_llm.llmapi import reasoning_parser

from dyn_cli.backends.trtllm import BACKEND
from dyn_cli.core.errors import ConfigError
from dyn_cli.core.processing import Chat, Text
from dyn_cli.core.request import ChatContext, Request, Sampling, join_deltas
from dyn_cli.processing.preprocessor import default_preprocessor
from dyn_cli.processing.tokenizer.loading import load_tokenizer
from tests.support.chats import CLOCK, TOOL_TEMPLATE, WEATHER, call, calls_of, hermes, say
from tests.support.models import read_card

pytestmark = pytest.mark.slow  # they import transformers

UNFINISHED = [say("user", "Hi"), say("assistant", "Well,")]
HISTORY = [
    say("user", [{"type": "text", "text": "Weather?"}]),
    say("assistant", "", tool_calls=[call("get_weather", '{"city": "Oslo"}')]),
    say("tool", "Snow 雪", tool_call_id="abcDEF123"),
]


@pytest.mark.parametrize(
    ("source", "template"),
    [
        (Text("Once upon"), None),
        (Chat(messages=HISTORY[:1]), None),
        (Chat(messages=HISTORY, template_kwargs={"enable_thinking": False}), TOOL_TEMPLATE),
        (Chat(messages=UNFINISHED, add_generation_prompt=False, continue_final_message=True), None),
    ],
    ids=["text", "parts", "calls", "continued"],
)
def test_the_preprocessor_agrees_with_dyns(model, source, template):
    card = read_card(model, chat_template=template)
    processor = BACKEND.preprocessor(card).encode(source)
    assert processor.token_ids == default_preprocessor(card).encode(source).token_ids


def test_tools_reach_the_template_and_a_malformed_call_does_not_end_the_conversation(model):
    processor = BACKEND.preprocessor(read_card(model, chat_template=TOOL_TEMPLATE))
    prompt = processor.encode(Chat(messages=HISTORY, tools=[CLOCK]))
    assert "Does get_time." in processor.decode(prompt.token_ids)
    malformed = say("assistant", "", tool_calls=[call("get_time", "{oops")])
    assert "{oops" in processor.decode(processor.encode(Chat(messages=[malformed])).token_ids)


def test_the_tokenizer_mode_names_a_custom_tokenizer(card):
    processor = BACKEND.preprocessor(replace(card, tokenizer_mode="deepseek_v32"))
    prompt = processor.encode(Chat(messages=[say("user", "Hi")]))
    assert processor.decode(prompt.token_ids) == "[user]Hi[assistant]"
    with pytest.raises(ConfigError, match="Use one of auto, hf, slow, deepseek_v32"):
        BACKEND.preprocessor(replace(card, tokenizer_mode="mistral"))


def parse_output(card, prompt, text, *, reasoning="qwen3"):
    """Parse `text` as one chunk, and check that one token at a time gives the same result."""
    processor = BACKEND.postprocessor(
        replace(card, tool_parser="hermes", reasoning_parser=reasoning)
    )
    prompt_ids, ids = (load_tokenizer(card).encode(part).ids for part in (prompt, text))
    chat = ChatContext(tools=[WEATHER, CLOCK])
    request = Request(id="r", token_ids=prompt_ids, sampling=Sampling(max_tokens=999), chat=chat)
    whole, stream = (
        join_deltas([processor.begin(request).push(ids, "stop")]),
        processor.begin(request),
    )
    assert join_deltas([*(stream.push([n], None) for n in ids), stream.push([], "stop")]) == whole
    return whole


def test_the_parsers_find_reasoning_and_calls(card):
    calls = hermes("get_time") + hermes("get_weather", city="Oslo")
    delta = parse_output(card, "Hi", f"<think>Hm.</think>One moment.{calls}")
    assert (delta.reasoning, delta.content, delta.finish) == ("Hm.", "One moment.", "tool_calls")
    assert calls_of(delta) == [("get_time", {}), ("get_weather", {"city": "Oslo"})]


@pytest.mark.parametrize("name", ["qwen3", "deepseek_r1"])
def test_the_prompt_decides_whether_reasoning_is_open(card, name):
    opened = parse_output(card, "Hi<think>\n", "Hm.</think>1 <", reasoning=name)
    closed = parse_output(card, "Hi<think></think>\n", "1 <", reasoning=name)
    assert (opened.reasoning, opened.content) == ("Hm.", "1 <")
    assert (closed.reasoning, closed.content) == ("", "1 <")


@pytest.mark.usefixtures("stable_release")
def test_the_stable_releases_reasoning_parser_flushes_its_buffered_text(card):
    closed = parse_output(card, "Hi", "<think>Hm.</think>1 <")
    cut_off = parse_output(card, "Hi<think>\n", "1 <")
    assert (closed.reasoning, closed.content) == ("Hm.", "1 <")
    assert (cut_off.reasoning, cut_off.content) == ("1 <", "")


def test_text_that_a_reasoning_parsers_finish_leaves_behind_is_kept(card, monkeypatch):
    empty = reasoning_parser.ReasoningParserResult()
    monkeypatch.setattr(reasoning_parser._ThinkParser, "finish", lambda _: empty)
    assert parse_output(card, "Hi", "1 <").content == "1 <"


@pytest.mark.usefixtures("stable_release")
def test_the_stable_release_accepts_its_tokenizer_alias(card):
    processor = BACKEND.preprocessor(replace(card, tokenizer_mode="deepseek_v32"))
    prompt = processor.encode(Chat(messages=[say("user", "Hi")]))
    assert processor.decode(prompt.token_ids) == "[user]Hi[assistant]"


def test_a_parser_that_the_engine_lacks_is_rejected(card):
    with pytest.raises(ConfigError, match="TensorRT-LLM has no parser 'mistral'"):
        BACKEND.postprocessor(replace(card, tool_parser="mistral"))
