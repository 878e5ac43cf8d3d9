"""The flags of `vllm serve` and SGLang's server that dyn's frontend carries out."""

import json
import socket
import ssl
import tempfile
from pathlib import Path

import httpx
import pytest
import trustme

from tests.support.chats import TOOL_TEMPLATE, WEATHER, say
from tests.support.models import copy_model
from tests.support.server import HELLO, Server, join_text, read_events, run_dyn, wait_until

pytestmark = pytest.mark.slow

SHOWS_CONTENT = "{{ reasoning_effort }}|{{ messages[0].content | tojson }}"


@pytest.fixture(scope="module")
def socket_path():
    with tempfile.TemporaryDirectory(prefix="t-") as directory:  # pytest's own path is too long
        yield Path(directory, "http.sock")


@pytest.fixture(scope="module")
def server(start_sim, socket_path):
    """A server with most of the flags set, which must replace a stale socket file."""
    socket.create_server(str(socket_path), family=socket.AF_UNIX).close()
    with start_sim(
        *("--uds", socket_path, "-asc", 2, "--max-logprobs", 30, "--response-role", "bot"),
        *("--chat-template", TOOL_TEMPLATE, "--trust-request-chat-template"),
        *("--chat-template-content-format=openai", "--reasoning-effort-map.medium", "low"),
        *("--enable-force-include-usage", "--return-tokens-as-token-ids", "--allow-auto-truncate"),
        *("--fingerprint-mode", "custom", "--fingerprint-value", "v7", "--enable-log-outputs"),
        *("--tool-call-parser", "hermes"),
        *("--tool-strict-level", "parameter", "--enable-tokenizer-info-endpoint"),
        *("--max-tokenize-tokens", 300, "--sse-keep-alive-interval", 0.05),
        *("--max-model-len", 1024, "--step-ms", 1, "--prefill-tokens-per-s", 2000),
        env={"VLLM_API_KEY": "a,b"},
    ) as server:
        server.http.close()
        server.http = httpx.Client(
            transport=httpx.HTTPTransport(uds=str(socket_path)),
            base_url="http://localhost",
            headers={"authorization": "Bearer a,b"},
            timeout=300,
        )
        yield server.ready()
        assert server.stop() == 0
        assert not socket_path.exists()


def render_prompt(server, **fields):
    tokens = server.http.post("/tokenize", json={"chat_template": SHOWS_CONTENT} | fields)
    return server.http.post("/detokenize", json=tokens.json()).json()["prompt"]


def test_a_unix_socket_takes_the_place_of_the_port(server, socket_path):
    assert server.url == f"unix://{socket_path}"
    assert f"curl --unix-socket {socket_path} http://localhost/v1/" in server.log
    assert not [s for process in server.descendants() for s in process.net_connections("tcp")]
    assert server.command("chat", "Hi", "--max-tokens", 3).stdout.strip()
    assert json.loads(server.command("bench", "-n", 2, "--json").stdout)["failed"] == 0


def test_a_socket_in_use_and_a_users_file_are_left_alone(server, model, socket_path):
    (notes := socket_path.with_name("notes")).write_text("precious")
    for path in (socket_path, notes):
        result = run_dyn("serve", model, "--backend", "sim", "--uds", path)
        assert (result.returncode, "Address already in use" in result.stderr) == (2, True)
    assert (notes.read_text(), server.health()) == ("precious", 200)


def test_vllms_environment_variable_sets_the_api_key(server):
    assert server.http.get("/v1/models", headers={"authorization": "Bearer a"}).status_code == 401
    assert not any("VLLM_API_KEY" in process.environ() for process in server.descendants())


def test_api_server_count_sets_the_frontends(server):
    assert len(server.http.get("/dyn/status").json()["frontends"]) == 2


def test_max_logprobs_moves_the_limit(server, sim):
    (choice,) = server.chat(logprobs=True, top_logprobs=30, max_tokens=1).json()["choices"]
    assert len(choice["logprobs"]["content"][0]["top_logprobs"]) == 30
    for rejected, param in (
        (server.chat(logprobs=True, top_logprobs=31), "top_logprobs"),
        (server.complete("a", prompt_logprobs=31), "prompt_logprobs"),
        (sim.complete("a", logprobs=21), "logprobs"),
    ):
        error = rejected.json()["error"]
        assert (error["param"], "--max-logprobs" in error["message"]) == (param, True)


def test_tokens_show_as_ids_unless_the_request_says_otherwise(server):
    fields = {"logprobs": 0, "max_tokens": 2, "return_token_ids": True}
    (choice,) = server.complete("a", **fields).json()["choices"]
    assert choice["logprobs"]["tokens"] == [f"token_id:{n}" for n in choice["token_ids"]]
    (choice,) = server.complete("a", **fields, return_tokens_as_token_ids=False).json()["choices"]
    assert "".join(choice["logprobs"]["tokens"]) == choice["text"]


def test_a_requests_template_gets_a_list_of_parts_and_the_mapped_effort(server, sim):
    shown = render_prompt(server, messages=HELLO, reasoning_effort="medium")
    assert shown == 'low|[{"type": "text", "text": "Hello!"}]'
    assert server.chat(chat_template="{% if %}").json()["error"]["param"] == "chat_template"
    assert "--trust-request-chat-template" in sim.chat(chat_template="a").json()["error"]["message"]


def test_a_slow_stream_has_comments_the_role_the_fingerprint_and_usage(server):
    body = {"messages": [say("user", "word " * 600)], "stream": True, "max_tokens": 3}
    lines = server.http.post("/v1/chat/completions", json=body).text.split("\n\n")
    assert ": keep-alive" in lines
    events = [json.loads(line.removeprefix("data: ")) for line in lines if "{" in line]
    assert events[0]["choices"][0]["delta"]["role"] == "bot"
    assert {event["system_fingerprint"] for event in events} == {"v7"}
    assert all("usage" in event for event in events)
    assert (events[-1]["choices"], events[-1]["usage"]["completion_tokens"]) == ([], 3)


def test_a_long_prompt_and_its_max_tokens_are_cut_to_the_context(server):
    usage = server.complete([5] * 2000, max_tokens=50).json()["usage"]
    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (1023, 1)


def test_outputs_are_logged(server):
    reply = {"dyn": {"sim": {"reply": "Good day."}}, "prompt": "a"}
    server.http.post("/v1/completions", json=reply, headers={"x-request-id": "job-7"})
    server.wait_for_log("output: request=job-7 finish_reason=stop content='Good day.'")
    assert "output delta: request=job-7 content='Good'" in server.log


def test_the_strict_level_holds_a_plain_tool_to_its_schema(server, agent_sim):
    call = f'<tool_call>\n{{"name": "{WEATHER["function"]["name"]}", "arguments": 7}}\n</tool_call>'
    fields = {"tools": [WEATHER], "dyn": {"sim": {"reply": call}}}
    assert [each.chat(**fields).status_code for each in (agent_sim, server)] == [200, 400]


def test_tokenizer_info_and_the_tokenize_limit(server, sim):
    info = server.http.get("/tokenizer_info").json()
    assert (info["eos_token"], info["chat_template"]) == ("<|im_end|>", TOOL_TEMPLATE)
    assert sim.http.get("/tokenizer_info").status_code == 404
    rejected = server.http.post("/tokenize", json={"prompt": "word " * 400})
    assert "--max-tokenize-tokens is 300" in rejected.json()["error"]["message"]


class TestSglangsFlags:
    @pytest.fixture(scope="class")
    @staticmethod
    def server(tmp_path_factory):
        templates = [{"name": n, "template": f"{n}:{SHOWS_CONTENT}"} for n in ("default", "rag")]
        directory = copy_model(
            tmp_path_factory.mktemp("model"),
            tokenizer_config={"chat_template": templates},
            config={"vision_config": {"a": 1}},
        )
        with Server(
            *(directory, "--backend", "sim", "--hf-chat-template-name", "rag", "--step-ms", 0),
            *("--chat-template-content-format", "string", "--fingerprint-mode", "full"),
            *("--preferred-sampling-params", '{"max_new_tokens": 2}'),
            "--stream-response-default-include-usage",
        ) as server:
            yield server.ready()

    def test_the_named_template_gets_the_content_as_a_string(self, server):
        parts = [{"type": "text", "text": text} for text in "ab"]
        prompt = render_prompt(server, messages=[say("user", parts)], chat_template=None)
        assert prompt == 'rag:|"a\\nb"'

    def test_a_stream_has_usage_and_the_preferred_length_by_default(self, server):
        body = {"messages": HELLO, "stream": True}
        *chunks, last, _ = read_events(server.http.post("/v1/chat/completions", json=body))
        assert (len(join_text(chunks).split()), last["usage"]["completion_tokens"]) == (2, 2)

    def test_the_preferred_length_is_not_a_cap(self, server):
        assert server.chat(max_tokens=5).json()["usage"]["completion_tokens"] == 5

    def test_the_full_fingerprint_names_the_engine(self, server):
        assert "-sim-" in server.chat().json()["system_fingerprint"]

    def test_a_vision_model_gets_a_warning(self, server):
        assert "also takes image input, but dyn finds no placeholder" in server.log


def test_client_certificates_are_checked_and_a_renewed_certificate_is_loaded(start_sim, tmp_path):
    old, new, clients = (trustme.CA() for _ in range(3))
    pem, authorities = tmp_path / "server.pem", tmp_path / "clients.pem"
    old.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    clients.cert_pem.write_to_path(authorities)

    def connects(trusted, issuer):
        trusted.configure_trust(context := ssl.create_default_context())
        if issuer:
            issuer.issue_cert("client.test").configure_cert(context)
        try:
            return httpx.get(f"{server.url}/health", verify=context, trust_env=False).is_success
        except httpx.TransportError:
            return False

    flags = ("--ssl-certfile", pem, "--ssl-ca-certs", authorities, "--ssl-cert-reqs", 2)
    with start_sim(*flags, "--enable-ssl-refresh", "--ssl-ciphers", "ECDHE+AESGCM") as server:
        server.ready()
        assert [connects(old, issuer) for issuer in (clients, new, None)] == [True, False, False]
        pem.write_text("half written")
        server.wait_for_log("keeps its old TLS certificate")
        assert connects(old, clients)
        new.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
        wait_until(lambda: connects(new, clients))
        assert [connects(new, issuer) for issuer in (new, None)] == [False, False]
