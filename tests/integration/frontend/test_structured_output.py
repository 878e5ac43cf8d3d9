"""Structured output through a whole server, whose `sim` engine follows real grammars."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jsonschema
import psutil
import pytest

from tests.support.chats import CLOCK, TOOL_TEMPLATE, WEATHER, hermes, script, tool
from tests.support.constraints import NEEDS_LLGUIDANCE, PERSON, force_tool, json_schema
from tests.support.server import HELLO, run_dyn, wait_until

NEEDS_XGRAMMAR = {"type": "object", "propertyNames": {"enum": ["a"]}, "minProperties": 1}
STRICT = {"type": "function", "function": {"name": "greet", "strict": True, "parameters": PERSON}}
SLOW = {"type": "string", "pattern": "^.{0,5000}$"}


@pytest.fixture(scope="module")
def server(start_sim):
    flags = ("--step-ms", 0, "--reply-tokens", 8, "--chat-template", TOOL_TEMPLATE)
    with start_sim(*flags, "--dyn-grammar-timeout", 3) as server:
        yield server.ready()


@pytest.fixture(scope="module")
def llguidance_server(start_sim):
    """A server with only one grammar backend, and with another tool-call format."""
    flags = ("--dyn-grammar-backend", "llguidance", "--tool-call-parser", "qwen3_coder")
    with start_sim("--step-ms", 0, "--reply-tokens", 4, *flags) as server:
        yield server.ready()


def read_choice(response):
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]


def generate_content(server, **fields):
    choice = read_choice(server.chat(**fields))
    assert choice["finish_reason"] == "stop"
    return choice["message"]["content"]


def read_error(response):
    assert response.status_code == 400, response.text
    return response.json()["error"]["message"]


@pytest.mark.parametrize(
    "fields",
    [
        json_schema(PERSON),
        {"structured_outputs": {"json": PERSON, "regex": None}},
        {"guided_json": json.dumps(PERSON), "guided_decoding_backend": "guidance"},
    ],
)
def test_every_spelling_of_a_schema_is_enforced(server, fields):
    jsonschema.validate(json.loads(generate_content(server, **fields)), PERSON)
    text = read_choice(server.complete("A person:", max_tokens=200, **fields))["text"]
    jsonschema.validate(json.loads(text), PERSON)


@pytest.mark.parametrize(
    "spell", [lambda k, v: {"structured_outputs": {k: v}}, lambda k, v: {f"guided_{k}": v}]
)
@pytest.mark.parametrize(
    ("kind", "value", "pattern"),
    [
        ("regex", r"\d{3}-[a-z]", r"\d{3}-[a-z]"),
        ("choice", ["red", "雪"], "red|雪"),
        ("grammar", 'root ::= "a" [0-9] "!"', r"a\d!"),
    ],
)
def test_regexes_choices_and_grammars_are_enforced(server, spell, kind, value, pattern):
    assert re.fullmatch(pattern, generate_content(server, **spell(kind, value)))


def test_json_object_gives_an_object(server):
    assert isinstance(
        json.loads(generate_content(server, response_format={"type": "json_object"})), dict
    )


def test_a_response_that_is_cut_off_ends_with_length(server):
    assert (
        read_choice(server.chat(max_tokens=3, **json_schema(PERSON)))["finish_reason"] == "length"
    )


@pytest.mark.parametrize(
    ("tool_choice", "finish"), [(force_tool("get_weather"), "stop"), ("required", "tool_calls")]
)
def test_a_forced_calls_arguments_are_just_the_object(server, tool_choice, finish):
    reply = script(hermes("get_weather", city="Oslo"))
    choice = read_choice(server.chat(tools=[CLOCK, WEATHER], tool_choice=tool_choice, **reply))
    (call,) = choice["message"]["tool_calls"]
    assert call["function"] == {"name": "get_weather", "arguments": '{"city": "Oslo"}'}
    assert (choice["message"]["content"], choice["finish_reason"]) == (None, finish)


def test_a_call_can_be_forced_on_a_model_with_no_format(sim):
    choice = read_choice(sim.chat(tools=[CLOCK, STRICT], tool_choice=force_tool("greet")))
    (call,) = choice["message"]["tool_calls"]
    jsonschema.validate(json.loads(call["function"]["arguments"]), PERSON)


@pytest.mark.slow
@pytest.mark.parametrize("fixture", ["server", "llguidance_server"], ids=["hermes", "qwen3_coder"])
def test_the_sim_finishes_calls_that_it_makes_up(request, fixture):
    server, offered = request.getfixturevalue(fixture), tool("f", a={"type": "string"})
    offered["function"]["parameters"]["required"] = ["a"]
    for word in "abcdef":
        messages = [{"role": "user", "content": word}]
        response = server.chat(messages, tools=[offered], tool_choice="required", max_tokens=300)
        assert read_choice(response)["finish_reason"] == "tool_calls"


def test_allowed_tools_rule_out_the_others(server):
    only = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [CLOCK]}}
    fields = {"tools": [CLOCK, WEATHER], "tool_choice": only}
    assert read_choice(server.chat(**fields, **script(hermes("get_time"))))["message"]["tool_calls"]
    assert "the grammar rejects" in read_error(
        server.chat(**fields, **script(hermes("get_weather")))
    )


def test_a_strict_tool_binds_only_itself(server):
    loose = tool("tag", labels={"type": "array", "uniqueItems": True})
    fields = {"tools": [STRICT, loose]}
    assert generate_content(server, **fields, **script("Just talk.")) == "Just talk."
    assert read_choice(server.chat(**fields, **script(hermes("tag", z=0, labels=1))))["message"][
        "tool_calls"
    ]
    assert "the grammar rejects" in read_error(
        server.chat(**fields, **script(hermes("greet", name=1)))
    )


def test_tools_and_a_format_allow_either_a_call_or_the_format(server):
    fields = {"tools": [CLOCK], **json_schema({"const": [1]})}
    assert generate_content(server, **fields, **script("[1]")) == "[1]"
    assert read_choice(server.chat(**fields, **script(hermes("get_time"))))["message"]["tool_calls"]
    assert "the grammar rejects" in read_error(server.chat(**fields, **script("Talk.")))


@pytest.mark.slow
def test_auto_finds_a_library_for_each_request_and_forgets_it(server):
    for schema in (PERSON, NEEDS_LLGUIDANCE, NEEDS_XGRAMMAR, NEEDS_LLGUIDANCE):
        jsonschema.validate(json.loads(generate_content(server, **json_schema(schema))), schema)
        assert generate_content(server, **script("Free.")) == "Free."
    assert generate_content(server, guided_choice=["a<|im_start|>b"]) == "a<|im_start|>b"
    named = {"json": NEEDS_LLGUIDANCE, "backend": "xgrammar"}
    assert "maxLength and pattern" in read_error(server.chat(structured_outputs=named))
    two = {"json": {"allOf": [{"type": "string"}, {"enum": ["a"]}]}, "backend": "xgrammar"}
    assert "allOf" in read_error(server.chat(structured_outputs=two))

    def list_libraries(pid):
        return set(re.findall("xgrammar|llguidance", Path(f"/proc/{pid}/maps").read_text()))

    status = server.http.get("/dyn/status").json()
    assert list_libraries(status["workers"][0]["pid"]) == {"xgrammar", "llguidance"}
    assert (
        list_libraries(server.process.pid) == list_libraries(status["frontends"][0]["pid"]) == set()
    )


def list_compilers(server):
    worker = psutil.Process(server.workers()[0]["pid"])
    return [p for p in worker.children(recursive=True) if not p.children()]


@pytest.mark.slow
def test_a_slow_schema_blocks_no_other_request_and_times_out(server):
    def generate_regex(pattern):
        return generate_content(
            server, structured_outputs={"regex": pattern, "backend": "xgrammar"}
        )

    assert generate_regex("a") == "a"
    with ThreadPoolExecutor(1) as thread:
        slow = thread.submit(server.chat, structured_outputs={"json": SLOW, "backend": "xgrammar"})
        wait_until(lambda: server.total("active_requests"))
        assert generate_regex("a") == generate_content(server, **script("a")) == "a"
        assert not slow.done()
        assert generate_regex("b") == "b"
        assert "over 3 s to compile" in read_error(slow.result())


def test_a_compiler_that_dies_is_replaced(server):
    assert generate_content(server, guided_regex="first") == "first"
    for process in (killed := list_compilers(server)):
        process.kill()
    wait_until(lambda: not psutil.Process(server.workers()[0]["pid"]).children())
    assert killed
    assert generate_content(server, guided_regex="second") == "second"


def nest_schema(depth):
    return {"items": nest_schema(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"structured_outputs": {"regex": "(a", "backend": "llguidance"}}, "unclosed group"),
        (json_schema(nest_schema(64)), "more than 64 levels"),
        (json_schema({"enum": ["x" * 2**19]}), "the limit is 524288"),
        ({"guided_json": "{"}, "not valid JSON"),
        ({"response_format": {"type": "json_schema", "json_schema": PERSON}}, "field schema"),
        ({"tools": [tool("tag", x={"not": {"const": 1}})], "tool_choice": "required"}, "tool tag"),
        (
            {"structured_outputs": {"regex": r"[^\s\S]", "backend": "llguidance"}},
            "no output can match",
        ),
        ({"guided_choice": []}, "guided_choice"),
        ({"guided_regex": "a", **json_schema({})}, "each ask for a different output format"),
        ({"response_format": {"type": "json_schema"}}, "lacks its json_schema"),
        ({"structured_outputs": {"regex": "a", "whitespace_pattern": " "}}, "not supported"),
        ({"structured_outputs": {"regex": "a", "backend": "outlines"}}, "outlines"),
        ({"guided_regex": "a", "tools": [CLOCK]}, "could also match a tool call"),
        ({"tool_choice": "required"}, "there are no tools"),
        ({"tools": [CLOCK], "tool_choice": force_tool("gone")}, "'gone', which is not in tools"),
        ({"tools": [CLOCK, CLOCK]}, "Two tools"),
    ],
)
def test_a_400_comes_before_any_streaming(server, fields, message):
    assert message in read_error(server.chat(HELLO, stream=True, **fields))


@pytest.mark.slow
def test_a_fixed_backend_is_the_only_one(llguidance_server):
    server, named = llguidance_server, {"regex": "a", "backend": "xgrammar"}
    assert re.search("xgrammar.*llguidance", read_error(server.chat(structured_outputs=named)))
    assert "propertyNames" in read_error(server.chat(**json_schema(NEEDS_XGRAMMAR)))
    assert generate_content(server, structured_outputs=named | {"backend": "llguidance"}) == "a"


@pytest.mark.slow
def test_a_backend_that_cannot_enforce_grammars_rejects_the_flag(model):
    result = run_dyn(
        "serve", model, "--backend", "hello", "--port", 0, "--dyn-grammar-backend", "xgrammar"
    )
    assert result.returncode == 2
    assert "the hello backend cannot enforce grammars" in result.stderr
