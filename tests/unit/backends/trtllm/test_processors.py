"""The engine's own tokenizer, templating and parsers, compared with dyn's."""

import pytest
from msgspec.structs import replace
from tensorrt_llm.llmapi import reasoning_parser

from dyn_cli.backends.trtllm import BACKEND
from dyn_cli.core.errors import ConfigError, InvalidRequest
from dyn_cli.core.processing import Chat, Text
from dyn_cli.core.request import ChatContext, Request, Sampling, join_deltas
from dyn_cli.processing.preprocessor import default_preprocessor
from dyn_cli.processing.tokenizer.loading import load_tokenizer
from tests.support.chats import CLOCK, TOOL_TEMPLATE, WEATHER, call, calls_of, hermes, say
from tests.support.models import card_of

pytestmark = pytest.mark.slow  # they import transformers

BEGUN = [say("user", "Hi"), say("assistant", "Well,")]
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
        (Chat(messages=BEGUN, add_generation_prompt=False, continue_final_message=True), None),
    ],
    ids=["text", "parts", "calls", "continued"],
)
def test_its_preprocessor_agrees_with_dyns(model, source, template):
    card = card_of(model, chat_template=template)
    theirs = BACKEND.preprocessor(card).encode(source)
    assert theirs.token_ids == default_preprocessor(card).encode(source).token_ids


def test_tools_reach_the_template_and_bad_history_is_refused(model):
    theirs = BACKEND.preprocessor(card_of(model, chat_template=TOOL_TEMPLATE))
    prompt = theirs.encode(Chat(messages=HISTORY, tools=[CLOCK]))
    assert "Does get_time." in theirs.decode(prompt.token_ids)
    with pytest.raises(InvalidRequest, match="TensorRT-LLM refuses this chat"):
        theirs.encode(Chat(messages=[say("assistant", "", tool_calls=[call("get_time", "{")])]))


def test_the_tokenizer_mode_names_a_custom_tokenizer(card):
    theirs = BACKEND.preprocessor(replace(card, tokenizer_mode="deepseek_v32"))
    prompt = theirs.encode(Chat(messages=[say("user", "Hi")]))
    assert theirs.decode(prompt.token_ids) == "[user]Hi[assistant]"
    with pytest.raises(ConfigError, match="Use one of auto, hf, slow, deepseek_v32"):
        BACKEND.preprocessor(replace(card, tokenizer_mode="mistral"))


def parsed(card, prompt, text, *, reasoning="qwen3"):
    """The answer to one chunk, having checked that single tokens give the same."""
    theirs = BACKEND.postprocessor(replace(card, tool_parser="hermes", reasoning_parser=reasoning))
    prompt_ids, ids = (load_tokenizer(card).encode(part).ids for part in (prompt, text))
    chat = ChatContext(tools=[WEATHER, CLOCK])
    request = Request(id="r", token_ids=prompt_ids, sampling=Sampling(max_tokens=999), chat=chat)
    whole, answer = join_deltas([theirs.begin(request).push(ids, "stop")]), theirs.begin(request)
    assert join_deltas([*(answer.push([n], None) for n in ids), answer.push([], "stop")]) == whole
    return whole


def test_its_parsers_find_reasoning_and_calls(card):
    calls = hermes("get_time") + hermes("get_weather", city="Oslo")
    delta = parsed(card, "Hi", f"<think>Hm.</think>One moment.{calls}")
    assert (delta.reasoning, delta.content, delta.finish) == ("Hm.", "One moment.", "tool_calls")
    assert calls_of(delta) == [("get_time", {}), ("get_weather", {"city": "Oslo"})]


@pytest.mark.parametrize("name", ["qwen3", "deepseek_r1"])
def test_the_prompt_decides_whether_reasoning_is_open(card, name):
    opened = parsed(card, "Hi<think>\n", "Hm.</think>1 <", reasoning=name)
    closed = parsed(card, "Hi<think></think>\n", "1 <", reasoning=name)
    assert (opened.reasoning, opened.content) == ("Hm.", "1 <")
    assert (closed.reasoning, closed.content) == ("", "1 <")


@pytest.mark.usefixtures("stable_release")
def test_the_stable_releases_reasoning_parser_gives_up_the_text_that_it_holds_back(card):
    closed = parsed(card, "Hi", "<think>Hm.</think>1 <")
    cut_off = parsed(card, "Hi<think>\n", "1 <")
    assert (closed.reasoning, closed.content) == ("Hm.", "1 <")
    assert (cut_off.reasoning, cut_off.content) == ("1 <", "")


def test_text_that_a_reasoning_parsers_finish_leaves_behind_is_kept(card, monkeypatch):
    empty = reasoning_parser.ReasoningParserResult()
    monkeypatch.setattr(reasoning_parser._ThinkParser, "finish", lambda _: empty)
    assert parsed(card, "Hi", "1 <").content == "1 <"


@pytest.mark.usefixtures("stable_release")
def test_the_stable_release_takes_its_tokenizer_alias(card):
    theirs = BACKEND.preprocessor(replace(card, tokenizer_mode="deepseek_v32"))
    prompt = theirs.encode(Chat(messages=[say("user", "Hi")]))
    assert theirs.decode(prompt.token_ids) == "[user]Hi[assistant]"


def test_a_parser_that_it_lacks_is_refused(card):
    with pytest.raises(ConfigError, match="TensorRT-LLM has no parser 'mistral'"):
        BACKEND.postprocessor(replace(card, tool_parser="mistral"))
