"""Models whose format has no name, from the engine's tokens to each API's client."""

import json

import pytest

from tests.support.chats import CLOCK, WEATHER, script
from tests.support.data import data_file
from tests.support.models import copy_model_with_tokens
from tests.support.output_formats import build_template
from tests.support.server import HELLO, Server, run_dyn, wait_until

GEMMA_TOKENS = ["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>']
GEMMA_CALL = '<|tool_call>call:get_weather{city:<|"|>Oslo<|"|>,days:2}<tool_call|>'
GEMMA_REPLY = f"<|channel>thought\nHm.\n<channel|>{GEMMA_CALL}"
ARGUMENTS = {"city": "Oslo", "days": 2}


def make_strict(tool, **schema):
    function = tool["function"]
    parameters = function["parameters"] | schema
    return tool | {"function": function | {"strict": True, "parameters": parameters}}


def read_calls(response):
    assert response.status_code == 200, response.text
    calls = response.json()["choices"][0]["message"]["tool_calls"]
    return [(call["function"]["name"], json.loads(call["function"]["arguments"])) for call in calls]


@pytest.fixture(scope="module")
def gemma_args(tmp_path_factory):
    """The test model, with Gemma 4's template and its markers as special tokens."""
    folder = copy_model_with_tokens(tmp_path_factory.mktemp("gemma"), GEMMA_TOKENS)
    template = data_file("more-chat-templates/google-gemma-4-31B-it.jinja")
    return folder, "--backend", "sim", "--chat-template", template


@pytest.fixture(scope="module")
def gemma(gemma_args):
    # A launch line from a vLLM recipe names the engine's parsers.
    names = ("--tool-call-parser", "gemma4", "--reasoning-parser", "gemma4")
    with Server(*gemma_args, "--step-ms", 0, *names) as server:
        yield server.ready()


def test_the_status_and_the_log_show_the_format(gemma):
    (model,) = gemma.http.get("/dyn/status").json()["models"]
    assert (model["tool_call_parser"], model["reasoning_parser"]) == ("derived", "derived")
    assert model["tool_call_example"].startswith(GEMMA_CALL)
    assert "gemma4 names an engine's parser, which the sim backend lacks" in gemma.log


@pytest.mark.slow
def test_dyn_check_shows_the_format(gemma_args):
    result = run_dyn("check", *gemma_args)
    assert f"The model writes a tool call like this:\n    {GEMMA_CALL}" in result.stdout
    assert "same     postprocessor: tool call" in result.stdout


@pytest.mark.parametrize("tokens_per_step", [1, 5, 99])
def test_every_api_streams_the_reasoning_and_the_call(gemma, tokens_per_step):
    extra = {"extra_body": script(GEMMA_REPLY, tokens_per_step=tokens_per_step), "model": ""}
    function = WEATHER["function"]
    with gemma.openai() as client:
        with client.chat.completions.stream(messages=HELLO, tools=[WEATHER], **extra) as stream:
            message = stream.get_final_completion().choices[0].message
        with client.responses.stream(
            input="Hi", tools=[{"type": "function", **function}], **extra
        ) as stream:
            thought, call = stream.get_final_response().output
    assert (message.reasoning, message.content or None) == ("Hm.", None)
    assert json.loads(message.tool_calls[0].function.arguments) == ARGUMENTS
    assert (thought.content[0].text, json.loads(call.arguments)) == ("Hm.", ARGUMENTS)
    tools = [{"name": function["name"], "input_schema": function["parameters"]}]
    with (
        gemma.anthropic() as client,
        client.messages.stream(messages=HELLO, tools=tools, max_tokens=99, **extra) as stream,
    ):
        thought, call = stream.get_final_message().content
    assert (thought.thinking, call.input) == ("Hm.", ARGUMENTS)


def test_an_earlier_call_is_in_the_prompt_as_the_model_wrote_it(gemma):
    message = gemma.chat(tools=[WEATHER], **script(GEMMA_CALL)).json()["choices"][0]["message"]
    result = {"role": "tool", "content": "Snow.", "tool_call_id": message["tool_calls"][0]["id"]}
    body = {"messages": [*HELLO, message, result], "tools": [WEATHER]}
    assert GEMMA_CALL in gemma.http.post("/dyn/explain", json=body).json()["prompt"]


def test_strict_and_forced_calls_are_enforced_in_the_models_markup(gemma):
    strict = [make_strict(WEATHER, required=["city", "days"])]
    assert read_calls(gemma.chat(tools=strict, reasoning_effort="low", **script(GEMMA_REPLY))) == [
        ("get_weather", ARGUMENTS)
    ]
    wrong = gemma.chat(tools=strict, **script(GEMMA_CALL.replace(":2", ":true")))
    assert "the grammar rejects" in wrong.json()["error"]["message"]
    ((_, arguments),) = read_calls(
        gemma.chat(tools=strict, tool_choice="required", parallel_tool_calls=False, max_tokens=300)
    )
    assert [type(arguments[key]) for key in ("city", "days")] == [str, int]


@pytest.mark.parametrize("schema", [{"not": {"required": ["x"]}}, {"type": "array"}])
def test_a_strict_tool_that_cannot_be_enforced_is_served_and_logged_once(gemma, schema):
    num_logged = gemma.log.count("schemas are not enforced")
    tools = [make_strict(WEATHER, **schema), CLOCK]
    for _ in range(2):
        assert read_calls(gemma.chat(tools=tools, **script(GEMMA_CALL))) == [
            ("get_weather", ARGUMENTS)
        ]
    assert gemma.chat(tools=tools, tool_choice="required").status_code == 400
    wait_until(lambda: gemma.log.count("schemas are not enforced") > num_logged)
    assert gemma.log.count("schemas are not enforced") == num_logged + 1


def test_startup_warns_of_a_template_whose_calls_cannot_be_read_back(model):
    template = build_template("<c{{ f.name[0] }}>{{ f.name }}{{ f.arguments | tojson }}</c>")
    result = run_dyn(
        "run", model, "--backend", "sim", "--chat-template", template, "--exec", "true"
    )
    assert "dyn cannot read back the tool calls that the chat template writes" in result.stderr
    assert "pass its name with --tool-call-parser" in result.stderr
