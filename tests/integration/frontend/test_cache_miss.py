"""/dyn/explain and `dyn explain` name the reason for which a request misses the prefix cache."""

import copy
import json

import pytest
from msgspec.structs import replace

from dyn_cli.backends import sim
from tests.support.chats import CLOCK, WEATHER, call, say
from tests.support.cli import invoke_dyn
from tests.support.data import template
from tests.support.in_process import InProcessServer

RULES = "Follow these rules. " * 20
CHAT = {
    "messages": [
        say("system", f"It is 09:14:07. {RULES}"),
        say("user", "Weather in Oslo?"),
        say("assistant", "", tool_calls=[call("get_weather", '{"city": "Oslo", "days": 2}')]),
        say("tool", "Snow.", tool_call_id="abcDEF123"),
    ],
    "tools": [WEATHER, CLOCK],
}
NEXT_TURN = [say("assistant", "It snows."), say("user", "And tomorrow?")]


def start_with_adapter(launch):
    engine = sim.BACKEND.start(launch)
    engine.info = replace(engine.info, adapters=("pirate",))
    return engine


@pytest.fixture(scope="module")
def server(card):
    card = replace(card, chat_templates={"default": template("qwen3")}, tool_parser="hermes")
    with InProcessServer(card, start=start_with_adapter) as server:
        yield server


def compare(server, earlier, later, **fields):
    response = server.http.post("/dyn/explain", json={"earlier": earlier, "later": later, **fields})
    assert response.status_code == 200, response.text
    return response.json()["comparison"]


def locate(server, earlier, later):
    comparison = compare(server, earlier, later)
    return comparison["cause"], comparison["path"]


def edit(body, *path, to):
    """Return a copy of a body in which the value at `path` is replaced by `to(value)`."""
    body = parent = copy.deepcopy(body)
    for step in path[:-1]:
        parent = parent[step]
    parent[path[-1]] = to(parent[path[-1]])
    return body


def reverse_keys(value):
    return dict(reversed(value.items()))


def later_time(text):
    return text.replace("09:14:07", "09:15:32")


LATER_CHAT = edit(CHAT, "messages", 0, "content", to=later_time)


def test_a_changed_timestamp_is_found_and_its_cost_is_what_the_engine_sees(server):
    earlier, later = (
        edit(CHAT, "messages", 1, "content", to=lambda _: f"{RULES}It is {time}.")  # noqa: B023
        for time in ("09:14:07", "09:15:32")
    )
    comparison = compare(server, earlier, later)
    assert (comparison["cause"], comparison["path"]) == ("text_changed", "messages[1].content")
    assert comparison["character"] == len(f"{RULES}It is 09:1")
    assert comparison["excerpt"]["shared"].endswith("It is 09:1")
    assert (comparison["excerpt"]["earlier"][:4], comparison["excerpt"]["later"][:4]) == (
        "4:07",
        "5:32",
    )
    _, usage = (server.chat(**body, max_tokens=1).json()["usage"] for body in (earlier, later))
    assert usage["prompt_tokens_details"]["cached_tokens"] == comparison["shared_tokens"] // 16 * 16
    assert usage["prompt_tokens"] == comparison["shared_tokens"] + comparison["lost_tokens"]


@pytest.mark.parametrize(
    ("path", "change", "cause", "found_path"),
    [
        (["tools"], lambda tools: tools[::-1], "items_reordered", "tools[0]"),
        (["tools"], lambda tools: tools[1:], "removed", "tools[0]"),
        (
            ["tools"],
            lambda tools: [*tools, {"type": "function", "function": {"name": "f"}}],
            "added",
            "tools[2]",
        ),
        (["tools", 1, "function"], reverse_keys, "keys_reordered", "tools[1].function"),
        (
            ["tools", 1, "function", "description"],
            str.upper,
            "text_changed",
            "tools[1].function.description",
        ),
        (
            ["messages"],
            lambda old: [old[0], say("user", "Note."), *old[1:]],
            "added",
            "messages[1]",
        ),
        (["messages"], lambda old: [old[0], *old[2:]], "removed", "messages[1]"),
        (["messages", 3, "content"], lambda _: "[cleared]", "text_changed", "messages[3].content"),
        (
            ["messages", 2, "tool_calls", 0, "function", "arguments"],
            lambda text: json.dumps(reverse_keys(json.loads(text))),
            "keys_reordered",
            "messages[2].tool_calls[0].function.arguments",
        ),
    ],
)
def test_the_change_is_named_among_others_that_do_not_matter(
    server, path, change, cause, found_path
):
    later = edit(CHAT, *path, to=change)
    later["messages"] = [*map(reverse_keys, later["messages"]), *NEXT_TURN]
    assert locate(server, {"seed": 1, **CHAT}, {"seed": 2, **later}) == (cause, found_path)


def test_of_two_changes_the_first_in_the_prompt_is_named(server):
    later = edit(CHAT, "messages", 1, "content", to=str.upper) | {"tools": [CLOCK, WEATHER]}
    comparison = compare(server, CHAT, later)
    assert "tools[0] (tool get_time) is where get_weather was" in comparison["summary"]


def test_a_template_that_drops_earlier_reasoning_is_named(server):
    earlier = edit(CHAT, "messages", 2, to=lambda m: m | {"reasoning_content": "I need the tool."})
    later = edit(earlier, "messages", to=lambda messages: [*messages, *NEXT_TURN])
    assert locate(server, earlier, later) == ("template_drops", "messages[2].reasoning_content")


@pytest.mark.parametrize(
    ("fields", "cause", "path"),
    [
        ({"cache_salt": "tenant"}, "cache_salt", "cache_salt"),
        ({"model": "pirate"}, "adapter", "model"),
        ({"prompt_logprobs": 0}, "prompt_logprobs", None),
    ],
)
def test_a_separate_cache_loses_every_token(server, fields, cause, path):
    comparison = compare(server, CHAT, CHAT | fields)
    assert (comparison["cause"], comparison["path"]) == (cause, path)
    assert comparison["lost_tokens"] == comparison["later_tokens"]


def test_changed_template_arguments_are_named(card):
    card = replace(card, chat_templates={"default": template("gptoss")}, tool_parser="openai")
    low, high = ({"chat_template_kwargs": {"reasoning_effort": e}} for e in ("low", "high"))
    with InProcessServer(card) as server:
        comparison = compare(server, CHAT | low, CHAT | high)
        assert locate(server, CHAT, CHAT | {"reasoning_effort": "low"}) == (
            "added",
            "reasoning_effort",
        )
    assert (
        comparison["summary"]
        == 'chat_template_kwargs.reasoning_effort changes from "low" to "high".'
    )


def test_prompts_that_agree_lose_nothing(server):
    longer = edit(CHAT, "messages", to=lambda messages: [*messages, *NEXT_TURN])
    pairs = {"extension": (CHAT, longer), "identical": (CHAT, CHAT), "shortened": (longer, CHAT)}
    for cause, pair in pairs.items():
        comparison = compare(server, *pair)
        assert (comparison["cause"], comparison["lost_tokens"]) == (cause, 0)


def test_a_generation_prompt_that_the_history_lacks_still_counts_as_an_extension(server):
    earlier = CHAT | {"chat_template_kwargs": {"enable_thinking": False}}
    later = edit(earlier, "messages", to=lambda messages: [*messages, *NEXT_TURN])
    comparison = compare(server, earlier, later)
    assert (comparison["cause"], comparison["excerpt"]["earlier"]) == (
        "extension",
        "<think>\n\n</think>\n\n",
    )


@pytest.mark.parametrize(
    ("build", "path"),
    [
        (lambda text: {"prompt": text}, "prompt"),
        (lambda text: {"inputs": text}, "inputs"),
        (
            lambda text: {"instructions": RULES, "input": [say("developer", text)]},
            "input[0].content",
        ),
        (
            lambda text: {
                "metadata": {"user_id": text},
                "system": [
                    {"type": "text", "text": f"x-anthropic-billing-header: {text}"},
                    {"type": "text", "text": text, "cache_control": {"type": "ephemeral"}},
                ],
                "messages": [say("user", "Hi")],
            },
            "system[1].text",
        ),
    ],
)
def test_every_api_is_recognized_and_its_own_field_is_named(server, build, path):
    assert locate(server, build("At 09:14:07."), build("At 09:15:32.")) == ("text_changed", path)


def test_bodies_of_two_apis_can_be_compared(server):
    earlier = {"messages": [say("user", "Hi"), say("assistant", "Yes?"), say("user", "Oslo")]}
    assert locate(server, earlier, {"input": earlier["messages"]}) == ("identical", None)
    later = edit(earlier, "messages", 2, "content", to=lambda _: "Bergen")
    assert locate(server, earlier, {"input": later["messages"]}) == ("api", "messages[2].content")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"earlier": CHAT}, "later"),
        ({"earlier": CHAT, "later": CHAT, "api": "other"}, "api"),
        ({"earlier": CHAT, "later": {"messages": [{}]}}, "The later request, read as the chat API"),
    ],
)
def test_a_bad_pair_is_rejected_by_name(server, body, message):
    response = server.http.post("/dyn/explain", json=body)
    assert response.status_code == 400
    assert message in response.json()["error"]["message"]


def test_the_command_compares_two_saved_bodies(server, tmp_path):
    earlier, later = tmp_path / "1.json", tmp_path / "2.json"
    earlier.write_text(json.dumps(CHAT, indent=1), "utf-8-sig", newline="\r\n")
    later.write_text(json.dumps(LATER_CHAT), "utf-16")
    comparison = compare(server, CHAT, LATER_CHAT)
    output = invoke_dyn("explain", earlier, later, "--url", server.url).stdout
    assert output.startswith("messages[0].content (system message) changes at character 10.\n")
    assert f"{comparison['lost_tokens']} tokens, which are prefilled again" in output
    as_json = invoke_dyn("explain", earlier, later, "--url", server.url, "--json").stdout
    assert json.loads(as_json)["comparison"] == comparison

    later.write_text("{")
    failed = invoke_dyn("explain", earlier, later, "--url", server.url)
    assert (failed.returncode, f"{later} is not valid JSON" in failed.stderr) == (2, True)


def test_a_change_is_located_even_if_the_content_changes_shape(server):
    earlier = {"messages": [say("user", [{"type": "text", "text": RULES}])]}
    later = {"messages": [say("user", f"{RULES[:50]}!{RULES[50:]}")]}
    comparison = compare(server, earlier, later)
    assert (comparison["cause"], comparison["character"]) == ("text_changed", 50)


def test_a_responses_body_is_read_as_its_route_reads_it(server):
    first = server.http.post("/v1/responses", json={"input": "Hi", "max_output_tokens": 16}).json()
    turns = [say(role, RULES * 8) for role in ("user", "assistant") * 20]
    for body in (
        {"input": "And now?", "previous_response_id": first["id"]},
        {"input": [*turns, say("user", "Well?")], "truncation": "auto"},
    ):
        expected = server.http.post("/v1/responses/input_tokens", json=body).json()["input_tokens"]
        assert server.http.post("/dyn/explain", json=body).json()["prompt_tokens"] == expected
