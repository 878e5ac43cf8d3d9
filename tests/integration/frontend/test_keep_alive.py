"""A healthy stream or connection never looks dead to a proxy."""

import asyncio
import contextlib
import json
import re
import socket
import threading

import anthropic
import httpx
import openai
import pytest

from dyn_cli.backends import sim
from dyn_cli.config.resolution import resolve_settings
from dyn_cli.core.errors import ConfigError, InvalidRequest
from tests.support.chats import script
from tests.support.in_process import InProcessServer
from tests.support.server import HELLO

INTERVAL_S = 0.02
REPLY = script("red blue")
REJECTED_MAX_TOKENS = 13
GATED_MAX_TOKENS = 2  # Each step of such a request waits for `STEPS_ALLOWED`.
STEPS_ALLOWED = threading.Semaphore(0)


def start_slow_engine(launch):
    """Start an engine that is silent for several intervals before each step or rejection."""
    engine = sim.BACKEND.start(launch)
    generate = engine.generate

    async def generate_slowly(request):
        async with contextlib.aclosing(generate(request)) as outputs:
            async for output in outputs:
                if request.sampling.max_tokens == GATED_MAX_TOKENS:
                    await asyncio.to_thread(STEPS_ALLOWED.acquire, timeout=30)
                else:
                    # The frontend's timer shares this event loop, so it ticks at least as often.
                    for _ in range(12):
                        await asyncio.sleep(INTERVAL_S / 2)
                if request.sampling.max_tokens == REJECTED_MAX_TOKENS:
                    raise InvalidRequest("The engine rejects this.")
                yield output

    engine.generate = generate_slowly
    return engine


@pytest.fixture(scope="module")
def server(card):
    flags = ("--sse-keep-alive-interval", INTERVAL_S, "--dyn-keep-alive-timeout", 0.5)
    with InProcessServer(card, *flags, start=start_slow_engine) as server:
        server.http.headers["connection"] = "close"  # so that no test races with that timeout
        yield server


@pytest.mark.parametrize(
    ("route", "body", "keep_alive"),
    [
        ("/v1/chat/completions", {"messages": HELLO}, "^: keep-alive\n\n"),
        ("/v1/completions", {"prompt": "Hi"}, "^: keep-alive\n\n"),
        ("/v1/responses", {"input": "Hi"}, "^: keep-alive\n\n"),
        ("/v1/messages", {"messages": HELLO}, '^event: ping\ndata: {"type":"ping"}\n\n'),
        ("/invocations", {"prompt": "Hi"}, "^ +$"),
    ],
)
def test_keep_alives_come_before_the_first_token_and_between_tokens(
    server, route, body, keep_alive
):
    limit = {"max_output_tokens" if "input" in body else "max_tokens": GATED_MAX_TOKENS}
    text, num_allowed = "", 0
    with server.http.stream(
        "POST", route, json={**body, **limit, **REPLY, "stream": True}
    ) as stream:
        for piece in stream.iter_text():
            text += piece
            gaps = re.split('"red"|" blue"', text, maxsplit=2)[:2]
            if num_allowed < len(gaps) and re.search(keep_alive, gaps[num_allowed], re.MULTILINE):
                num_allowed += 1
                STEPS_ALLOWED.release()
    assert (num_allowed, '" blue"' in text) == (2, True)


def test_json_lines_stay_valid(server):
    response = server.http.post("/invocations", json={"inputs": "Hi", "stream": True, **REPLY})
    lines = list(map(json.loads, response.text.splitlines()))
    assert response.text.startswith(" ")
    assert lines[-1]["generated_text"] == "red blue"


def test_real_clients_read_a_stream_with_keep_alives(server):
    common = {"model": "model", "extra_body": REPLY}
    with server.openai() as client:
        with client.chat.completions.stream(messages=HELLO, **common) as stream:
            assert stream.get_final_completion().choices[0].message.content == "red blue"
        with client.responses.stream(input="Hi", **common) as stream:
            assert stream.get_final_response().output_text == "red blue"
    with (
        server.anthropic() as client,
        client.messages.stream(messages=HELLO, max_tokens=9, **common) as stream,
    ):
        assert stream.get_final_text() == "red blue"


def test_a_late_rejection_is_the_apis_error_event(server):
    common = {"model": "model", "stream": True}
    chat = {"messages": HELLO, "max_tokens": REJECTED_MAX_TOKENS, **common}
    with server.openai() as client:
        stream = client.chat.completions.create(**chat)
        with pytest.raises(openai.APIError, match="The engine rejects this"):
            list(stream)
        *_, last = client.responses.create(
            input="Hi", max_output_tokens=REJECTED_MAX_TOKENS, **common
        )
        assert (last.type, last.response.error.message) == (
            "response.failed",
            "The engine rejects this.",
        )
    with server.anthropic() as client:
        stream = client.messages.create(**chat)
        with pytest.raises(anthropic.APIStatusError, match="The engine rejects this"):
            list(stream)


def test_a_rejection_within_the_interval_keeps_its_status(card):
    with InProcessServer(card, start=start_slow_engine) as server:
        assert server.chat(stream=True, max_tokens=REJECTED_MAX_TOKENS).status_code == 400


def test_a_whole_response_gets_no_keep_alive(server):
    assert server.chat(max_tokens=REJECTED_MAX_TOKENS).status_code == 400
    assert server.chat(**REPLY).text.startswith("{")


def test_an_idle_connection_is_closed_after_the_timeout(server):
    url = httpx.URL(server.url)
    with socket.create_connection((url.host, url.port), timeout=30) as connection:
        connection.sendall(b"GET /live HTTP/1.1\r\nHost: test\r\n\r\n")
        with connection.makefile("rb") as received:
            assert received.read().endswith(b'{"status":"live"}')


def test_the_timeout_comes_from_the_flag_or_the_engines_variable():
    def get_timeout(*args, **environ):
        return resolve_settings(args, environ).limits.keep_alive_timeout_s

    assert get_timeout() == 120
    assert get_timeout(VLLM_HTTP_TIMEOUT_KEEP_ALIVE="620") == 620
    assert get_timeout(SGLANG_TIMEOUT_KEEP_ALIVE="95") == 95
    assert get_timeout("--dyn-keep-alive-timeout", "7", VLLM_HTTP_TIMEOUT_KEEP_ALIVE="620") == 7
    with pytest.raises(ConfigError, match="VLLM_HTTP_TIMEOUT_KEEP_ALIVE"):
        get_timeout(VLLM_HTTP_TIMEOUT_KEEP_ALIVE="long")
