"""No request, and no number of them, may use up what the others need."""

import json
import re
import socket
from contextlib import ExitStack, suppress

import httpx
import pytest
from msgspec.structs import replace

from tests.support.chats import TOOL_TEMPLATE, say
from tests.support.constraints import AMBIGUOUS_GRAMMAR
from tests.support.in_process import InProcessServer
from tests.support.server import HELLO, join_text, wait_until

MIB = 2**20
ENDLESS = {"messages": HELLO, "ignore_eos": True}


def connect(server):
    url = httpx.URL(server.url)
    return socket.create_connection((url.host, url.port), timeout=60)


def encode_head(num_bytes):
    head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: t\r\nContent-Length: {num_bytes}\r\n\r\n"
    return head.encode()


@pytest.fixture(scope="module")
def server(card):
    template = "{{ preface }}" + TOOL_TEMPLATE
    card = replace(card, chat_templates={"default": template})
    flags = ("--dyn-max-request-memory", "3MiB", "--allowed-origins", '["https://app.example"]')
    with InProcessServer(card, *flags, engine_flags=("--step-ms", 10)) as server:
        yield server


@pytest.mark.parametrize(
    "fields",
    [
        {"messages": [*HELLO, say("assistant", "", reasoning_content="1" * MIB)]},
        {"messages": HELLO, "chat_template_kwargs": {"preface": "1" * MIB}},
    ],
    ids=["reasoning", "template variable"],
)
def test_any_text_that_makes_a_prompt_huge_is_rejected_from_its_start(server, fields):
    message = server.chat(**fields).json()["error"]["message"]
    (counted,) = re.findall(r"\d{5,}", message)
    assert int(counted) < MIB / 16


@pytest.mark.parametrize(
    ("route", "name", "flag"),
    [
        ("/v1/chat/completions", "messages", "--dyn-max-messages"),
        ("/v1/messages", "messages", "--dyn-max-messages"),
        ("/v1/responses", "input", "--dyn-max-messages"),
        ("/v1/responses", "tools", "--dyn-max-tools"),
        ("/v1/completions", "prompt", "--dyn-max-n"),
    ],
)
def test_a_list_is_counted_before_its_items_are_read(server, route, name, flag):
    assert flag in server.http.post(route, json={name: [[]] * 100_000}).text


def test_large_bodies_share_a_budget_that_small_ones_do_not_need(server):
    large = {"max_tokens": 1, "user": "a" * 2 * MIB}

    def is_rejected_beside_an_upload():
        with connect(server) as upload:
            upload.sendall(encode_head(30 * MIB) + b" " * 3 * MIB)
            assert server.chat(max_tokens=5).is_success
            return "--dyn-max-request-memory" in server.chat(**large).text

    wait_until(is_rejected_beside_an_upload)  # if the upload is slow, it is the one to be rejected
    wait_until(lambda: server.chat(**large).is_success)


def test_stored_history_counts_towards_the_budget(server):
    body = {"input": "Hi", "max_output_tokens": 1, "truncation": "auto"}
    history = [{"role": "user", "content": "Hello", "id": "a" * 2 * MIB}]
    stored = server.http.post("/v1/responses", json=body | {"input": history}).raise_for_status()
    body["previous_response_id"] = stored.json()["id"]

    def is_rejected_beside_an_upload():
        with connect(server) as upload:
            upload.sendall(encode_head(30 * MIB) + b" " * 2 * MIB)
            assert server.chat(max_tokens=5).is_success
            return server.http.post("/v1/responses", json=body).status_code == 429

    wait_until(is_rejected_beside_an_upload)
    wait_until(lambda: server.http.post("/v1/responses", json=body).is_success)


@pytest.mark.parametrize(
    "next_request", [b"", b"GET /live HTTP/1.1\r\n\r\n"], ids=["", "pipelined"]
)
def test_a_client_that_leaves_after_a_large_request_is_noticed(server, next_request):
    body = json.dumps(ENDLESS | {"user": "a" * 100_000}).encode()
    with ExitStack() as stack:
        for _ in range(8):
            connection = stack.enter_context(connect(server))
            connection.sendall(encode_head(len(body)))
            server.health()  # so that the body arrives while the handler waits for it
            connection.sendall(body + next_request)
        wait_until(lambda: server.total("engine_running") == 8)
    server.wait_until_idle()


def test_the_time_to_the_first_token_is_recorded_while_the_request_runs(server):
    def count():
        text = server.http.get("/metrics").text
        return sum(map(float, re.findall(r"first_token_seconds_count\S* (\S+)", text)))

    before = count()
    with server.stream(**ENDLESS, after=2):
        assert count() == before + 1


@pytest.mark.parametrize(
    ("origin", "status"),
    [
        *(("https://other.example", 403), ("null", 403), ("http://localhost.example", 403)),
        *(("http://[", 403), ("https://app.example", 200), ("http://localhost:3000", 200)),
        *(("http://127.0.0.1", 200), ("http://[::1]:80", 200)),
    ],
)
def test_without_an_api_key_only_local_and_allowed_pages_are_served(server, origin, status):
    headers = {"origin": origin, "content-type": "text/plain"}
    response = server.http.post("/tokenize", content='{"prompt": "a"}', headers=headers)
    assert (response.status_code, "--allowed-origins" in response.text) == (status, status == 403)


def test_with_an_api_key_any_page_is_served_and_health_names_no_model(card):
    with InProcessServer(card, "--api-key", "k") as server:
        headers = {"origin": "https://other.example", "x-api-key": "k"}
        assert server.http.get("/v1/models", headers=headers).is_success
        assert server.http.get("/health", headers=headers).json()["models"] == {card.name: "ready"}
        assert server.http.get("/health").json() == {"status": "ready"}
        assert "Use one of" not in server.http.get("/health?model=x").text


@pytest.mark.parametrize(
    ("route", "fields", "is_limited"),
    [
        ("/v1/chat/completions", {"messages": HELLO, "logprobs": True}, True),
        ("/v1/chat/completions", {"messages": HELLO, "logprobs": True, "stream": True}, False),
        ("/v1/responses", {"input": "Hi", "stream": True}, True),
    ],
)
def test_logprobs_that_stay_in_memory_are_counted_as_they_come(
    card, monkeypatch, route, fields, is_limited
):
    monkeypatch.setattr("dyn_cli.frontend.serving.held_output.MAX_LOGPROBS_PER_RESPONSE", 2000)
    with InProcessServer(card, engine_flags=("--step-ms", 0, "--reply-tokens", 100)) as server:
        response = server.http.post(route, json=fields | {"top_logprobs": 20})
    assert ("over 2000 logprobs" in response.text) == is_limited


def test_a_long_response_is_the_same_streamed_or_not(card):
    fields = {"max_tokens": 700, "ignore_eos": True, "n": 2, "return_token_ids": True}
    with InProcessServer(card) as server:
        choice = server.chat(**fields).json()["choices"][1]
        with server.stream(**fields | {"n": 1}) as events:
            assert join_text(events) == choice["message"]["content"]
    assert len(choice["token_ids"]) == 700


def test_idle_connections_make_room_and_busy_ones_do_not(card):
    with InProcessServer(card, "--dyn-max-connections", 4, engine_flags=()) as server:
        server.http.close()
        with ExitStack() as stack:
            idle = [stack.enter_context(connect(server)) for _ in range(70)]
            assert httpx.get(f"{server.url}/live", trust_env=False).is_success
            with suppress(ConnectionResetError):
                assert idle[0].recv(1) == b""
            for _ in range(4):
                busy = stack.enter_context(connect(server))
                body = json.dumps(ENDLESS | {"stream": True}).encode()
                busy.sendall(encode_head(len(body)) + body)
                assert busy.recv(12) == b"HTTP/1.1 200"
            with httpx.Client(base_url=server.url, trust_env=False) as http:
                response = http.post("/tokenize", json={"prompt": "a" * 100_000})
                assert (response.status_code, "--dyn-max-connections" in response.text) == (
                    429,
                    True,
                )
                assert http.get("/live").is_success


@pytest.mark.slow
class TestGrammars:
    @pytest.fixture(scope="class")
    @staticmethod
    def server(start_sim):
        with start_sim("--step-ms", 1, "--dyn-grammar-timeout", 600) as server:
            yield server.ready()

    def test_a_sequence_with_slow_masks_sits_out_steps(self, server):
        fields = {"prompt": "a", "max_tokens": 8000, "min_tokens": 8000, "stream": True}
        before = server.total("output_tokens")
        with server.unread_request("/v1/completions", **fields, **AMBIGUOUS_GRAMMAR):
            wait_until(lambda: server.total("output_tokens") > before + 3)
            before = server.total("output_tokens")
            assert server.complete("b", max_tokens=500, ignore_eos=True).is_success
            assert server.total("output_tokens") - before < 500 + 100

    def test_a_small_grammar_waits_neither_for_a_few_slow_ones_nor_for_abandoned_ones(self, server):
        def build_slow(n):
            strings = {"type": "string", "minLength": 5000 + n, "maxLength": 9000}
            schema = {"type": "object", "properties": {f"k{k}": strings for k in range(50)}}
            return {"json": schema, "backend": "xgrammar"}

        with ExitStack() as stack:
            for n in range(16):
                fields = {"prompt": "a", "structured_outputs": build_slow(n)}
                stack.enter_context(server.unread_request("/v1/completions", **fields))
            wait_until(lambda: server.total("active_requests") == 16)
        server.wait_until_idle()
        with server.unread_request("/v1/completions", **fields):
            wait_until(lambda: server.total("active_requests") == 1)
            choice = {"choice": ["yes"], "backend": "xgrammar"}
            assert (
                server.complete("a", structured_outputs=choice).json()["choices"][0]["text"]
                == "yes"
            )

    @pytest.mark.parametrize("grammar", ['root ::= "a" root', 'root ::= [xy] b\nb ::= "a" b'])
    def test_a_grammar_that_forces_endless_text_is_the_clients_error(self, server, grammar):
        response = server.complete("a", structured_outputs={"grammar": grammar})
        assert (response.status_code, "never ends" in response.text) == (400, True)
