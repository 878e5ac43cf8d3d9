"""A derived format's grammar allows what the template writes, and its parser reads that."""

import functools
import json
from random import Random

import jsonschema
import pytest

from benchmarks.support.template_replies import TOOLS, Reply
from dyn_cli.core.grammar import (
    GRAMMAR_BACKENDS,
    JsonConstraint,
    StructuredOutputs,
    ToolCallConstraint,
)
from dyn_cli.core.request import ChatContext, Delta, join_deltas
from dyn_cli.processing.parsers.formats import iter_markup, resolve_reasoning_format
from dyn_cli.processing.parsers.markup import compile_markup, is_tag
from dyn_cli.processing.parsers.reasoning import ThinkTagFormat
from dyn_cli.processing.structured_output.constrained_output import ConstrainedOutputStream
from dyn_cli.processing.structured_output.layout import build_output_layout
from dyn_cli.processing.structured_output.rules import build_grammar_rule
from tests.support.chats import calls_of
from tests.support.grammars import CompiledGrammar
from tests.support.output_formats import every_format, get_reader

pytestmark = pytest.mark.parametrize("library", GRAMMAR_BACKENDS)

SCHEMAS = {
    tool["function"]["name"]: tool["function"]["parameters"] | {"additionalProperties": False}
    for tool in TOOLS
}
# These templates write a non-string value or a string in a way that JSON does not.
ONLY_NUMBERS = {"LFM2.5-8B-A1B", "attributes"}


class CodePoints:
    def push(self, token_ids, finish):
        return Delta(token_ids, "".join(map(chr, token_ids)), finish)


@functools.cache
def compile_layout(name, library, required):
    """Return the layout, and its grammar for a model whose tags are all special tokens."""
    card = get_reader(name).card
    schemas = {function: json.dumps(schema) for function, schema in SCHEMAS.items()}
    calls = ToolCallConstraint(schemas=schemas, required=required, parallel=True)
    structured = StructuredOutputs(calls=calls, param="tools")
    layout = build_output_layout(
        structured, card, ChatContext(), resolve_reasoning_format(card), ""
    )
    atoms = (atom for text in iter_markup(card.output_format) for atom in compile_markup(text))
    tags = {atom for atom in atoms if is_tag(atom) and atom[-1] in ">]["}
    # DeepSeek has a special token in the middle of its tags.
    special = ("\uff5cDSML\uff5c",) if "V3.2" in name else tuple(sorted(tags))
    return layout, CompiledGrammar(library, build_grammar_rule(layout), special)


def parse(layout, text):
    stream = ConstrainedOutputStream(layout, CodePoints())
    deltas = [delta for c in text for delta in stream.push_ordered([ord(c)], None)]
    return join_deltas([*deltas, *stream.push_ordered([], "stop")])


@every_format
@pytest.mark.parametrize("required", [False, True])
def test_the_grammar_allows_what_the_template_writes(name, library, required):
    layout, grammar = compile_layout(name, library, required)
    strings = {} if name in ONLY_NUMBERS else {"path": "007 a"}
    calls = [
        ("edit_file", {**strings, "ratio": 0.25}),
        ("ping", {}),
        ("search.web-v2", {"limit": 71}),
    ]
    replies = [Reply("", "", calls), Reply("", "", calls[2:])]
    if not required:
        replies += [Reply("", "Let me see.", calls), Reply("", "No need.", [])]
    for reply in replies:
        _, text, expected = get_reader(name).render(reply)
        if name == "google-gemma-4-31B-it" and reply.content and reply.calls:
            continue  # Its template puts the text after the calls.
        reasoning = layout.reasoning
        if reasoning and reasoning.close in text:
            if expected.content and expected.content in text.partition(reasoning.close)[0]:
                continue  # The template shows this text as reasoning.
            text = text.partition(reasoning.close)[2]
        if name == "attributes":
            text = text.replace('="0.25"', "=0.25").replace('="71"', "=71")
        text = text.strip()
        assert grammar.admits(text), text
        output = parse(layout, text)
        assert Reply("", output.content, calls_of(output)) == expected
        if reply.calls:
            assert not grammar.admits(text.replace("71", "many"))
            assert not grammar.admits(text.replace("web-v2", "web-v3"))


@every_format
def test_random_output_that_the_grammar_allows_has_valid_calls(name, library):
    layout, grammar = compile_layout(name, library, True)
    random = Random(0)
    texts = {grammar.walk(random, limit=300) for _ in range(12)} - {None}
    calls = [call for text in texts for call in calls_of(parse(layout, text))]
    assert len(calls) >= len(texts) > 0
    for function, arguments in calls:
        jsonschema.validate(arguments, SCHEMAS[function])


@pytest.mark.parametrize("name", ["Qwen3-Coder", "MiniMax-M2", "deepseek-ai-DeepSeek-V3.2"])
def test_a_strict_value_may_quote_its_closing_tag(name, library):
    layout, grammar = compile_layout(name, library, True)
    closer = layout.calls.markup.arguments.values[0].after.strip()
    calls = [("edit_file", {"text": f"A value ends with {closer} here, or `{closer}`."})]
    text = get_reader(name).render(Reply("", "", calls))[1].rpartition("</think>")[2].strip()
    assert grammar.admits(text)
    assert calls_of(parse(layout, text)) == calls


def test_constrained_content_may_end_with_the_models_own_markup(library):
    card = get_reader("ids and wrapped content").card
    structured = StructuredOutputs(content=JsonConstraint('{"type": "object"}'), param="schema")
    layout = build_output_layout(structured, card, ChatContext(), None, "")
    grammar = CompiledGrammar(library, build_grammar_rule(layout), ("<|say|>", "<|said|>"))
    for text in ('<|say|>{"a": 1}<|said|>', '<|say|>{"a": 1}', '{"a": 1}'):
        assert grammar.admits(text)
        assert parse(layout, text).content == '{"a": 1}'
    assert parse(layout, '{"a": "<|said|>"}<|said|>').content == '{"a": "<|said|>"}'


@pytest.mark.parametrize(("prompt", "may_reason"), [("Hi", True), ("<|think|>", False)])
def test_reasoning_may_end_like_any_message(library, prompt, may_reason):
    tags = ThinkTagFormat(names=(), open="<|think|>", close="<|end|><|begin|>assistant")
    structured = StructuredOutputs(content=JsonConstraint('{"type": "object"}'), param="schema")
    card = get_reader("lines").card
    layout = build_output_layout(structured, card, ChatContext(), tags, prompt + tags.close)
    grammar = CompiledGrammar(library, build_grammar_rule(layout), ())
    assert grammar.admits(f"<|think|>Hm.{tags.close}{{}}") == may_reason
