"""Requests over each limit, on a server whose limits are low, and malformed bytes."""

import json
import socket
from contextlib import ExitStack

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.chats import CLOCK, WEATHER, script
from tests.support.in_process import InProcessServer
from tests.support.server import HELLO, join_text, wait_until

LOW_LIMITS = {
    "max-body-size": "8KiB",
    "max-header-size": "2KiB",
    "max-json-depth": 8,
    "max-json-values": 500,
    "max-messages": 2,
    "max-tools": 1,
    "max-stops": 2,
    "max-n": 64,
    "max-queue": 2,
    "header-timeout": 0.5,
    "body-timeout": 3,
    "max-stream-buffer": "16KiB",
}
ENDLESS = {"prompt": "a", "ignore_eos": True, "max_tokens": 8000, "n": 64}
POST = b"POST /v1/completions HTTP/1.1\r\nHost: test\r\n"


@pytest.fixture(scope="module")
def server(card):
    flags = [f"--dyn-{name}={value}" for name, value in LOW_LIMITS.items()]
    with InProcessServer(
        card, *flags, engine_flags=("--step-ms", 0, "--max-num-seqs", 64)
    ) as server:
        yield server


def connect(server):
    url = httpx.URL(server.url)
    return socket.create_connection((url.host, url.port), timeout=60)


def send_raw(server, data):
    """Send raw bytes, and return all that the server sends before it closes the connection."""
    with connect(server) as connection:
        connection.sendall(data)
        return connection.makefile("rb").read()


def nest(levels):
    return [nest(levels - 1)] if levels else 0


@pytest.mark.parametrize(
    ("flag", "status", "within", "beyond"),
    [
        ("max-body-size", 413, {"user": "a" * 8000}, {"user": "a" * 8200}),
        ("max-body-size", 413, {"stop": "z" * 999, "n": 8}, {"stop": "z" * 999, "n": 40}),
        ("max-json-depth", 400, {"metadata": nest(7)}, {"metadata": nest(8)}),
        ("max-json-values", 413, {"metadata": [0] * 480}, {"metadata": [0] * 500}),
        ("max-messages", 400, {"messages": HELLO * 2}, {"messages": HELLO * 3}),
        ("max-tools", 400, {}, {"tools": [WEATHER, CLOCK]}),
        ("max-stops", 400, {"stop": ["a", "b"]}, {"stop": ["a", "b", "c"]}),
        ("max-n", 400, {"n": 64}, {"n": 65}),
    ],
)
def test_a_request_over_a_limit_is_rejected_with_the_flags_name(
    server, flag, status, within, beyond
):
    assert server.chat(max_tokens=1, **within).status_code == 200
    response = server.chat(max_tokens=1, **beyond)
    assert (response.status_code, f"--dyn-{flag}" in response.text) == (status, True)


def test_a_body_of_unknown_length_is_bounded_too(server):
    response = server.http.post("/v1/messages", content=iter([b" " * 5000] * 2))
    assert response.json()["error"]["type"] == "request_too_large"


def test_headers_are_bounded_apart_from_the_body(server):
    def status(size):
        body = {"prompt": "a", "user": "a" * 5000}
        return server.http.post("/v1/completions", json=body, headers={"x": "a" * size}).status_code

    assert (status(1500), status(1500), status(2100)) == (200, 200, 431)


def test_trailers_are_bounded(server):
    with connect(server) as connection:
        connection.sendall(POST + b"Transfer-Encoding: chunked\r\nExpect: 100-continue\r\n\r\n")
        reply = connection.makefile("rb")
        assert b"100" in reply.readline()
        connection.sendall(b"0\r\nx: " + b"a" * 3000)
        assert b"The trailers are over" in reply.read()


@pytest.mark.parametrize("route", ["/tokenize", "/v1/messages/count_tokens"])
def test_counting_tokens_has_the_same_limits(server, route):
    assert "--dyn-max-messages" in server.http.post(route, json={"messages": HELLO * 3}).text


def test_a_length_may_have_any_number_of_leading_zeros(sim):
    body = b'{"prompt": "a"}'
    head = b"Connection: close\r\nContent-Length: %s%d\r\n\r\n" % (b"0" * 5000, len(body))
    assert send_raw(sim, POST + head + body).split()[1] == b"200"


@pytest.mark.parametrize("own", [{"dp_rank": -1}, {"sim": {"tokens_per_step": 10**18}}])
def test_numbers_out_of_range_are_rejected(sim, own):
    assert sim.complete("a", dyn=own).status_code == 400


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sent", "flag"),
    [
        (POST, b"--dyn-header-timeout"),
        (POST + b"Content-Length: 9\r\n\r\n{", b"--dyn-body-timeout"),
    ],
)
def test_a_request_that_stalls_gets_408(server, sent, flag):
    reply = send_raw(server, sent)
    assert (reply.split()[1], flag in reply) == (b"408", True)


def test_an_unused_connection_is_closed_without_a_response(server):
    assert send_raw(server, b"") == b""


@pytest.mark.slow
def test_a_full_queue_is_a_429_with_retry_after(server):
    with ExitStack() as stack:
        stack.enter_context(server.unread_request("/v1/completions", **ENDLESS))
        wait_until(lambda: server.total("engine_running") == 64)
        stack.enter_context(server.unread_request(messages=HELLO, n=2))
        wait_until(lambda: server.total("active_requests") == 66)
        response = server.chat()
        assert (response.status_code, response.headers["retry-after"]) == (429, "1")
        assert "--dyn-max-queue" in response.text
    server.wait_until_idle()


@pytest.mark.slow
def test_a_slow_readers_stream_ends_with_an_error(server):
    with server.http.stream("POST", "/v1/completions", json=ENDLESS | {"stream": True}) as unread:
        server.wait_until_idle()
        *_, error, done, _ = unread.read().split(b"\n\n")
    assert (b"--dyn-max-stream-buffer" in error, done) == (True, b"data: [DONE]")


@pytest.mark.slow
def test_a_client_that_never_reads_loses_its_connection(server):
    def was_dropped():
        return "408" in "".join(
            line for line in server.http.get("/metrics").text.split() if "/v1/chat/" in line
        )

    with server.unread_request(messages=HELLO, ignore_eos=True, n=64, stream=True):
        wait_until(was_dropped)


def test_a_clients_text_cannot_inject_events_headers_or_log_lines(sim):
    text = "a\r\n\r\ndata: [DONE]\n\n\x1b[2J\x00"
    with sim.stream(**script(text), **{"canary\n\x1b[2J": 1}) as events:
        assert join_text(events) == text
    response = sim.http.get("/canary%0d%0aset-cookie:1", headers={"x-request-id": "a b"})
    assert (response.status_code, "set-cookie" in response.headers) == (404, False)
    assert response.headers["x-request-id"] != "a b"
    assert "canary" not in sim.http.get("/metrics").text
    sim.wait_for_log(r"'canary\n\x1b[2J'")
    assert "[DONE]" not in sim.log


BODIES = {
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "a"}], "stop": ["b"]},
    "/v1/completions": {"prompt": ["a"], "seed": 1, "logit_bias": {"1": 1}, "cache_salt": "a"},
    "/v1/responses": {"input": "a", "temperature": 1, "metadata": {"a": "b"}},
    "/v1/messages": {"messages": HELLO, "max_tokens": 1, "top_k": 1, "system": "a"},
    "/invocations": {"inputs": "a", "parameters": {"top_p": 1, "max_new_tokens": 1}},
    "/tokenize": {"prompt": "a", "model": "red"},
    "/detokenize": {"tokens": [1]},
    "/dyn/explain": {"prompt": "a", "dyn": {"worker": "worker-0", "dp_rank": 0}},
}
BAD_BYTES = [
    *(rb"\ud800", rb"\udc00a", rb"\u0000", b"\x00", b"\xff", b"\xed\xa0\x80", b"\xef\xbb\xbf"),
    *(b"NaN", b"-Infinity", b"e999", b"9" * 25, b"9" * 5000, b"-", b".5", b"[" * 5000, b'"', b""),
]


@pytest.mark.parametrize("route", BODIES)
@given(at=st.integers(0, 200), cut=st.integers(0, 1), piece=st.sampled_from(BAD_BYTES))
def test_no_bytes_give_a_500(sim, route, at, cut, piece):
    body = json.dumps(BODIES[route]).encode()
    at %= len(body)
    assert sim.http.post(route, content=body[:at] + piece + body[at + cut :]).status_code < 500
