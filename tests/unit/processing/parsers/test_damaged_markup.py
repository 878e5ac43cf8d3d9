"""Models slip in their own markup. In every format, the only sensible reading is taken."""

import ast
import itertools
import json
import re
from random import Random

import pytest

from benchmarks.support.template_replies import TOOLS, Reply, make_random_reply
from dyn_cli.core.request import ChatContext, Decoding, join_deltas
from dyn_cli.processing.parsers import formats
from dyn_cli.processing.parsers.markup import compile_markup, is_tag
from dyn_cli.processing.parsers.output_parser import build_output_parser
from dyn_cli.processing.parsers.reader import TextReader
from dyn_cli.processing.parsers.writing import write_calls
from tests.support.output_formats import TAGGED_FORMATS, every_format, get_reader
from tests.support.parsing import ONE_CALL, WEATHER_CALL, get_harness, list_in_order, summarize

EDIT = ("edit_file", {"path": "a.py", "ratio": 0.5})


def get_markup(name):
    return formats.resolve_call_markup(get_reader(name).card)


def read(name, text):
    whole = get_reader(name).read("Hi", text, itertools.repeat(len(text)))
    assert get_reader(name).read("Hi", text, itertools.repeat(1)) == whole
    return whole


def parse(name, pieces, finish="stop"):
    card = get_reader(name).card
    parser = build_output_parser(
        Decoding(),
        ChatContext(tools=TOOLS),
        formats.resolve_tool_format(card),
        formats.resolve_reasoning_format(card),
        formats.resolve_content_markup(card),
    )
    for piece in pieces:
        parser.feed(piece)
    return parser.take([], finish)


@pytest.mark.parametrize(
    ("parser", "opener"),
    [("qwen3_coder", "<tool_call>\n"), ("hermes", "<tool_call>\n"), ("glm45", "<tool_call>")],
)
def test_without_its_opening_tag_only_an_offered_tool_makes_a_call(parser, opener):
    text = "I will look.\n\n" + ONE_CALL[parser].removeprefix(opener)
    harness = get_harness(parser)
    assert summarize(harness.parse(text)) == ("", "I will look.", [WEATHER_CALL], "tool_calls")
    unknown = text.replace("get_weather", "get_news")
    assert summarize(harness.parse(unknown)) == ("", unknown, [], "stop")


@pytest.mark.parametrize(
    "name", ["ByteDance-Seed-OSS", "MiniMax-M2", "Kimi-K2-Thinking", "deepseek-ai-DeepSeek-V3.2"]
)
def test_a_derived_format_may_lack_its_opening_tag_too(name):
    text = re.sub(r"\A<[^>]+>", "", write_calls(get_markup(name), [EDIT]))
    assert read(name, f"Wait.{text}") == Reply("", "Wait.", [EDIT])


def test_a_call_that_prose_only_mentions_is_content():
    text = 'Send {"name": "get_weather", "arguments": {"city": "Oslo"}} to it.'
    assert summarize(get_harness("hermes").parse(text)) == ("", text, [], "stop")


@every_format
def test_a_value_may_hold_any_one_tag_of_its_format(name):
    markup = get_markup(name)
    tags = {
        atom
        for text in formats.iter_markup(markup)
        for atom in compile_markup(text)
        if is_tag(atom)
    }
    closers = (
        [value.after.replace("$key", "text") for value in markup.arguments.values]
        if markup.arguments
        else []
    )
    # Only the whole end of a call cannot be told from the real one.
    first_tag = re.match(r"\s*[^<]*(<[^>]*>)?", markup.after_arguments)[0]
    is_whole = markup.after_arguments == first_tag
    if not is_whole or (markup.end and len(compile_markup(first_tag)) == 1):
        closers += [closer + first_tag for closer in closers]
    for inner in sorted({*tags, *closers}):
        if markup.arguments and markup.arguments.values[0].escaping == "xml":
            inner = inner.replace('"', "")  # That format escapes its closer.
        for text in (f"A value ends with {inner} here.", f"x\n{inner}y"):
            calls = [("edit_file", {"text": text, "path": "a"}), EDIT]
            assert read(name, write_calls(markup, calls)) == Reply("", "", calls)


@pytest.mark.parametrize("name", TAGGED_FORMATS)
def test_text_may_follow_a_call_that_lacks_its_last_tag(name):
    markup = get_markup(name)
    closing = markup.after_arguments + markup.end
    call = ("edit_file", {"path": "a.py"})
    text = write_calls(markup, [call]).removesuffix(closing.rstrip())
    first_closer = re.match(r"\s*(\S*?>(?!\[)|\S)", markup.after_arguments)[0]
    assert read(name, f"{text}{first_closer} Done.").calls == [call]


def test_a_quoted_python_string_may_hold_quotes_calls_and_keywords():
    code = "print('a')\nf(x='b', y=['c'])"
    text = f"<|tool_call_start|>[edit_file(text='{code}', mode='new')]<|tool_call_end|>"
    expected = {"text": code, "mode": "new"}
    assert read("LFM2.5-8B-A1B", text.replace("mode", "path")).calls[0][1]["text"] == code
    assert read("LFM2.5-8B-A1B", text.replace(code, "b")).calls[0][1] == expected | {"text": "b"}


@pytest.mark.parametrize(
    ("parser", "text"),
    [
        (
            "hermes",
            "<tool_call>{\"name\": \"get_weather\", \"arguments\": {'city': 'Oslo', 'days': 2}}",
        ),
        ("pythonic", '[get_weather(city="""Oslo""", days="2",),]'),
        ("pythonic", r'[get_weather(city="\x4f\u0073lo", days=2)]'),
        ("mistral", '[TOOL_CALLS]get_weather[CALL_ID]abcdefgh1[ARGS]{"city": "Oslo", "days": 2}'),
    ],
)
def test_variations_with_one_reading_are_accepted(parser, text):
    assert summarize(get_harness(parser).parse(text)) == ("", "", [WEATHER_CALL], "tool_calls")


@every_format
def test_a_token_limit_never_gives_other_arguments(name):
    call = ("edit_file", {"path": "a.py", "ratio": 0.5, "text": "x y"})
    text = write_calls(get_markup(name), [call])
    for end in range(len(text)):
        output = join_deltas(parse(name, [text[:end]], "length"))
        assert output.finish == "length"
        for found in output.tool_calls:
            is_whole = found.arguments.endswith("}") and not found.arguments.endswith('"}"')
            assert not is_whole or json.loads(found.arguments) == call[1]


@every_format
def test_damaged_output_never_raises_loses_words_or_depends_on_chunking(name):
    random, markup = Random(name), get_markup(name)
    pieces = formats.iter_markup(get_reader(name).card.output_format)
    noise = [*(atom for text in pieces for atom in compile_markup(text)), *"{}[]()'\"\\,:=<> \n"]
    for _ in range(60):
        text = "Look. " + write_calls(markup, make_random_reply(random).calls or [EDIT])
        words = [f"W{n}W" for n in range(random.randrange(3))]
        for inserted in [*random.choices(noise, k=random.randrange(4)), *words]:
            at = random.choice([m.start() for m in re.finditer(r"(?<![W\d])", text)])
            removed = 0 if inserted in words else random.choice([0, 1, 9, 999])
            text = text[:at] + inserted + text[at + removed :]
        finish = random.choice(["stop", "length"])
        deltas = parse(name, [text], finish)
        assert list_in_order(parse(name, text, finish)) == list_in_order(deltas), text
        output = join_deltas(deltas)
        if output.finish == "tool_calls":
            assert all(isinstance(json.loads(call.arguments), dict) for call in output.tool_calls)
        # Only a call's id and the keys beside its arguments may be dropped.
        if (
            finish == "stop"
            and "$id" not in markup.before_arguments
            and '"$' not in markup.before_arguments
        ):
            assert [word for word in words if word not in str(output)] == [], text


@every_format
def test_no_output_is_read_more_than_a_few_times(name, monkeypatch):
    """Count the characters that are read again, for long runs of every beginning of a call."""
    num_reread, rewind = 0, TextReader.rewind

    def count_and_rewind(reader, mark):
        nonlocal num_reread
        num_reread += reader.mark() - mark
        rewind(reader, mark)

    monkeypatch.setattr(TextReader, "rewind", count_and_rewind)
    call = write_calls(get_markup(name), [("edit_file", {"path": "a", "text": "b"})])
    edges = [match.start() for match in re.finditer(r"\b|$", call)]
    runs = [(call[:start], call[start:end]) for start, end in itertools.pairwise(edges)]
    runs += [
        run for end in edges for run in (("", call[:end]), ("", call[end:]), (call[:end], "\n"))
    ]
    for head, unit in runs:
        counts = []
        for repeats in (10, 40):
            num_reread = 0
            parse(name, [head, *[unit] * repeats])
            counts.append(num_reread)
        assert counts[1] <= 6 * counts[0] + 100, (head, unit)


@pytest.mark.parametrize(
    ("name", "text"),
    [("Qwen3-Coder", "use <parameter=path> for it"), ("ByteDance-Seed-OSS", "a <parameter=x> b")],
)
def test_a_value_may_mention_the_tag_of_another_argument(name, text):
    call = ("edit_file", {"text": text, "path": "a.md"})
    assert read(name, write_calls(get_markup(name), [call])) == Reply("", "", [call])


@pytest.mark.parametrize("value", ['"a".upper(), days=1), get_weather(city="b"', '"a" + "b"'])
def test_a_python_expression_is_not_taken_for_a_string(value):
    text = f"[get_weather(city={value})]"
    output = get_harness("pythonic").parse(text)
    assert (output.content, output.finish) == (text, "stop")


@pytest.mark.parametrize("source", [r'"\0\a\101\18"', r'r"a\d"', "1_000", "0x1F"])
def test_python_literals_have_pythons_values(source):
    _, _, calls, _ = summarize(get_harness("pythonic").parse(f"[get_weather(other={source})]"))
    assert calls == [("get_weather", {"other": ast.literal_eval(source)})]


@pytest.mark.parametrize(
    ("parser", "text"),
    [
        ("qwen3_coder", "So:\n```\n<function=get_weather>\n</function>\n```\nShall I?"),
        ("hermes", 'Oh, {"name": "get_weather", "arguments": {}} was my call.'),
    ],
)
def test_an_example_without_its_outer_tags_is_content(parser, text):
    assert summarize(get_harness(parser).parse(text)) == ("", text, [], "stop")
    rest = text.removeprefix("Oh")
    _, content, calls, _ = summarize(get_harness(parser).parse(ONE_CALL[parser] + rest))
    assert (content, calls) == (rest, [WEATHER_CALL])


@pytest.mark.parametrize("text", ["Python prints <function f at 0x1>.", "Use <tool_call> tags."])
def test_an_answer_without_reasoning_may_mention_a_tag(text):
    parser = build_output_parser(
        Decoding(),
        ChatContext(tools=TOOLS, reasoning_open=True),
        formats.get_tool_format("qwen3_coder"),
        formats.get_reasoning_format("qwen3"),
    )
    parser.feed(text)
    assert join_deltas(parser.take([], None)).reasoning == text
    assert join_deltas(parser.take([], "stop")).content == text


@pytest.mark.parametrize("name", TAGGED_FORMATS[:-3])
def test_a_declared_key_may_have_spaces_and_brackets(name):
    arguments = {"my key": "a", "ids[]": "b"}
    schema = {"properties": {key: {"type": "string"} for key in arguments}}
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
    tool_format = formats.resolve_tool_format(get_reader(name).card)
    parser = build_output_parser(Decoding(), ChatContext(tools=tools), tool_format)
    parser.feed(write_calls(get_markup(name), [("f", arguments)]))
    (call,) = join_deltas(parser.take([], "stop")).tool_calls
    assert json.loads(call.arguments) == arguments
