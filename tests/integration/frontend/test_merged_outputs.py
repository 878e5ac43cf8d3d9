"""A busy frontend gets merged outputs, and its clients get the same responses in fewer events."""

from unittest.mock import patch

import pytest
from msgspec.structs import replace

from dyn_cli.frontend import load
from tests.support.chats import TOOL_TEMPLATE, WEATHER
from tests.support.in_process import InProcessServer, keep_frontend_busy
from tests.support.server import HELLO, read_events

WORDS = "one two three four five " * 8
CALL = f'{{"name": "get_weather", "arguments": {{"city": "{WORDS}"}}}}'
REPLY = f"<think>{WORDS}</think>{WORDS}<tool_call>\n{CALL}\n</tool_call>"


@pytest.fixture(scope="module")
def server(card):
    parsers = {"tool_parser": "hermes", "reasoning_parser": "qwen3"}
    card = replace(card, chat_templates={"default": TOOL_TEMPLATE}, **parsers)
    # No delay ends by itself, so only the end of a response sends what has been merged.
    with (
        keep_frontend_busy(),
        InProcessServer(card, "--dyn-max-output-delay", 600) as server,
    ):
        yield server


def stream_chat(server, **fields):
    body = {"messages": HELLO, "tools": [WEATHER], "dyn": {"sim": {"reply": REPLY}}, **fields}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, usage, _ = read_events(server.http.post("/v1/chat/completions", json=body))
    deltas = [chunk["choices"][0]["delta"] for chunk in chunks]
    calls = [call["function"] for delta in deltas for call in delta.get("tool_calls", ())]
    texts = ["".join(delta.get(key, "") for delta in deltas) for key in ("reasoning", "content")]
    return len(chunks), [*texts, "".join(call["arguments"] for call in calls), usage["usage"]]


def test_texts_and_usage_equal_those_of_a_stream_with_logprobs_which_is_never_merged(server):
    num_single, expected = stream_chat(server, logprobs=True, cache_salt="a")
    num_merged, merged = stream_chat(server, cache_salt="b")
    assert merged == expected
    assert merged[2] == f'{{"city": "{WORDS}"}}'
    assert num_merged < 12 < 120 < num_single


def test_lmis_stream_keeps_each_tokens_own_text(server):
    body = {"inputs": "Hi", "stream": True, "parameters": {"max_new_tokens": 8}}
    lines = server.http.post("/invocations", json=body).text.splitlines()
    assert len(lines) == 8
    assert not any('"text":""' in line for line in lines)


async def test_the_loop_is_busy_after_two_full_checks_and_calm_after_two_quiet_ones():
    shares = iter([1, 0.2, 1, 1, 0.5, 0.2, 0.2, 0.5])
    now, runnable_s, reports = 0, 0, []

    async def pass_a_second(_):
        nonlocal now, runnable_s
        now, runnable_s = now + 1, runnable_s + next(shares)

    with (
        patch.object(load, "asyncio", sleep=pass_a_second),
        patch.object(load, "time", monotonic=lambda: now),
        patch.object(load, "_open_runnable_clock", return_value=lambda: runnable_s),
        pytest.raises(RuntimeError, match="StopIteration"),
    ):
        await load.watch_load(reports.append)
    assert reports == [False, False, False, True, True, True, False, False]
