"""dyn reads back what transformers renders with a chat template, with no parser named."""

import itertools
from random import Random

import msgspec
import pytest

from benchmarks.support.template_replies import Reply, TemplateReader
from dyn_cli.core.output_format import OutputFormat
from dyn_cli.processing.parsers.formats import write_example_call
from tests.support.data import data_file
from tests.support.output_formats import (
    INVENTED_TEMPLATES,
    build_template,
    every_format,
    get_reader,
)

WITHOUT_CALLS = {
    *("HuggingFaceTB-SmolLM3-3B", "LFM2-8B-A1B", "LFM2.5-Instruct", "google-gemma-2-2b-it"),
    *("ibm-granite-granite-3.3-2B-Instruct", "llama-cpp-rwkv-world"),
    "microsoft-Phi-3.5-mini-instruct",
}


def test_random_replies_come_back_from_every_public_template():
    names = {path.stem for path in data_file("more-chat-templates").glob("*.jinja")}
    assert {name for name in names if not get_reader(name).card.tool_parser} == WITHOUT_CALLS
    assert {name for name in names if not get_reader(name).writes_calls} == WITHOUT_CALLS
    problems = {
        name: get_reader(name).find_misread_reply(Random(name), 8) for name in names - WITHOUT_CALLS
    }
    assert {name: problem for name, problem in problems.items() if problem} == {}


@pytest.mark.parametrize("name", INVENTED_TEMPLATES)
def test_random_replies_come_back_from_a_format_that_no_model_has(name):
    reader = get_reader(name)
    assert (reader.card.tool_parser, reader.card.reasoning_parser) == ("derived", "derived")
    assert reader.writes_calls
    assert reader.find_misread_reply(Random(name), 30) is None


@every_format
def test_a_format_survives_serialization(name):
    output_format = get_reader(name).card.output_format
    encoded = msgspec.msgpack.encode(output_format)
    assert msgspec.msgpack.decode(encoded, type=OutputFormat) == output_format


@pytest.mark.parametrize(
    ("name", "example"),
    [
        (
            "google-gemma-4-31B-it",
            '<|tool_call>call:get_weather{city:<|"|>Oslo<|"|>,days:2}<tool_call|>',
        ),
        ("LFM2.5-8B-A1B", "<|tool_call_start|>[get_weather(city='Oslo', days=2)]<|tool_call_end|>"),
        ("attributes", '<use tool="get_weather" city="Oslo" days="2"/>'),
    ],
)
def test_the_example_is_a_call_in_the_templates_markup(name, example):
    assert write_example_call(get_reader(name).card).startswith(example)


@pytest.mark.parametrize(
    ("name", "parser"),
    [
        ("Qwen-Qwen3-0.6B", "hermes"),
        ("Qwen3.5-4B", "qwen3_coder"),
        ("Mistral-Small-3.2-24B-Instruct-2506", "mistral"),
        ("deepseek-ai-DeepSeek-R1-Distill-Llama-8B", "deepseek_v3"),
        ("meta-llama-Llama-3.3-70B-Instruct", "llama3_json"),
        ("openai-gpt-oss-120b", "openai"),
    ],
)
def test_a_named_format_comes_before_a_derived_one(name, parser):
    assert get_reader(name).card.tool_parser == parser


def test_a_format_that_fits_only_the_probes_is_not_trusted():
    # The markup depends on the name, so the derivation succeeds and gives nonsense.
    call = "<c{{ f.name[0] }}>{{ f.name }}{{ f.arguments | tojson }}</c>"
    detected = TemplateReader(build_template(call)).detected
    assert (detected.tool_parser, detected.failed_checks) == (None, ["a call"])


def test_a_derived_format_names_what_it_cannot_read_back():
    call = "<c>{{ f.name }}{% for k, v in f.arguments.items() %}<k>{{ k }}<v>{{ v | string | replace('\\n', ' ') }}</v>{% endfor %}</c>"  # noqa: E501
    detected = TemplateReader(build_template(call)).detected
    assert detected.tool_parser == "derived"
    assert detected.failed_checks == ["strings with quotes and line breaks"]


def test_reasoning_tags_are_found_in_a_template_that_drops_reasoning():
    reader = TemplateReader(
        "{% for m in messages %}{{ m.content.split('</x:think>')[-1] }}<EOS>{% endfor %}"
        "{% if add_generation_prompt %}<x:think>{% endif %}"
    )
    found = reader.read("Hi<x:think>", "Hm.</x:think>Yes.", itertools.repeat(1))
    assert found == Reply("Hm.", "Yes.", [])


def test_calls_that_no_parser_reads_are_reported():
    call = '<call>{"name": "{{ f.name }}", "arguments": {{ f.arguments|tojson|tojson }}}</call>'
    detected = TemplateReader(build_template(call)).detected
    assert (detected.tool_parser, len(detected.failed_checks)) == (None, 1)
