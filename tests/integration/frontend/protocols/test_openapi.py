"""Every kind of body and event, validated against OpenAI's OpenAPI description."""

import pytest

from tests.support.chats import CLOCK, WEATHER, hermes, script
from tests.support.openapi import check
from tests.support.server import HELLO, read_events, read_typed_events

REPLY = f"<think>Hm.</think>Wait.{hermes('get_time')}{hermes('get_weather', city='雪')}"
FLAT_TOOLS = [{"type": "function", **tool["function"]} for tool in (CLOCK, WEATHER)]


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"n": 2, "logprobs": True, "top_logprobs": 2, "max_completion_tokens": 3},
        {"tools": [CLOCK, WEATHER], **script(REPLY)},
    ],
)
@pytest.mark.parametrize("usage", [False, True])
def test_chat_completions_match_the_schema(agent_sim, fields, usage):
    check(agent_sim.chat(**fields).json(), "CreateChatCompletionResponse")
    with agent_sim.stream(stream_options={"include_usage": usage}, **fields) as events:
        *chunks, done = events
    for chunk in chunks:
        check(chunk, "CreateChatCompletionStreamResponse")
    assert done == "[DONE]"
    assert [c for c in chunks if "usage" in c] == [c for c in chunks[-1:] if not c["choices"]]
    assert ("usage" in chunks[-1]) == usage


@pytest.mark.parametrize("fields", [{}, {"logprobs": 2, "n": 2}, {"echo": True, "logprobs": 1}])
def test_completions_match_the_schema(agent_sim, fields):
    """The description allows no null in two places where OpenAI's own server sends one."""
    chunks = list(read_events(agent_sim.complete("Once upon", stream=True, **fields)))[:-1]
    for body in (agent_sim.complete("Once upon", **fields).json(), *chunks):
        for choice in body["choices"]:
            choice["finish_reason"] = choice["finish_reason"] or "stop"  # before a stream's end
            if (scores := choice["logprobs"]) and scores["token_logprobs"][:1] == [None]:
                del scores["token_logprobs"][0], scores["top_logprobs"][0]  # an echo's first token
        check(body, "CreateCompletionResponse")


@pytest.mark.parametrize(
    "fields",
    [
        {"instructions": "Be brief.", "metadata": {"a": "b"}, "reasoning": {"effort": "low"}},
        {"top_logprobs": 2, "max_output_tokens": 3},
        {"text": {"format": {"type": "json_schema", "name": "s", "schema": {"const": 1}}}},
        {"tools": FLAT_TOOLS, **script(REPLY)},
        {"tools": FLAT_TOOLS, "tool_choice": {"type": "function", "name": "get_time"}},
        {"tools": [{"type": "namespace", "name": "n", "tools": FLAT_TOOLS}], **script("")},
    ],
)
def test_responses_match_the_schema(agent_sim, fields):
    body = {"input": HELLO, **fields}
    check(agent_sim.http.post("/v1/responses", json=body).json(), "Response")
    events = read_typed_events(agent_sim.http.post("/v1/responses", json=body | {"stream": True}))
    for event in events:
        check(event, "ResponseStreamEvent")
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert events[-1]["type"] in ("response.completed", "response.incomplete")


def test_models_token_counts_and_errors_match_the_schema(agent_sim):
    http = agent_sim.http
    assert check(http.get("/v1/models").json(), "ListModelsResponse")["data"]
    assert check(http.get("/v1/models/red").json(), "Model")["id"] == "red"
    count = http.post("/v1/responses/input_tokens", json={"input": "Hi"}).json()
    assert check(count, "TokenCountsResource")["input_tokens"]
    for failed in (http.get("/v1/models/x"), http.post("/v1/responses", json={}), http.get("/x")):
        check(failed.json(), "ErrorResponse")
