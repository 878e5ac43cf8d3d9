"""One server with all of the HTTP and prompt options set."""

import ssl
from pathlib import Path

import httpx
import pytest
import trustme

from tests.support.server import HELLO, run_dyn

KEY = {"authorization": "Bearer second-key"}


@pytest.fixture(scope="module")
def server(start_sim, tmp_path_factory):
    authority, pem = trustme.CA(), tmp_path_factory.mktemp("tls") / "server.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    context = ssl.create_default_context()
    authority.configure_trust(context)
    with start_sim(
        *("--ssl-certfile", pem, "--root-path", "/llm", "--allowed-origins", "https://app.test"),
        *("--chat-template", "{{ mood }}:{{ messages[0].content }}"),
        *("--default-chat-template-kwargs", '{"mood": "calm"}'),
        *("--override-generation-config", '{"max_new_tokens": 3}', "--step-ms", 0),
        env={"DYN_API_KEY": "first-key,second-key"},
    ) as server:
        server.http.close()
        server.http = httpx.Client(verify=context, trust_env=False, headers=KEY)
        yield server.ready()


def test_the_server_speaks_https(server):
    assert server.url.startswith("https://")
    assert server.chat().status_code == 200


@pytest.mark.parametrize("authorization", ["", "Bearer wrong", "first-key"])
def test_the_key_guards_every_route_but_the_health_checks(server, authorization):
    paths = ("/health", "/live", "/ping", "/v1/models", "/metrics", "/dyn/status", "/unknown")
    headers = {"authorization": authorization}
    assert [server.http.get(p, headers=headers).status_code for p in paths] == [200] * 3 + [401] * 4
    assert (
        server.http.post("/tokenize", headers=headers).json()["error"]["code"] == "invalid_api_key"
    )


def test_keys_stay_out_of_the_log_and_of_other_processes(server):
    assert "first-key" not in server.log
    for process in server.descendants():
        assert "first-key" not in str([process.cmdline(), process.environ()])


def test_a_dry_run_shows_no_key():
    flags = ("--api-key", "hush", "--hf-token", "hush", "--x_password=hush", "--max-tokens", "7")
    for form in ((), ("--json",)):
        shown = run_dyn("serve", "--backend", "sim", "--dry-run", *form, *flags).stdout
        assert ("hush" in shown, "--max-tokens" in shown) == (False, True)


def test_the_run_directory_is_private(server):
    (directory,) = server.folder.glob("dyn-*")
    assert directory.stat().st_mode & 0o777 == 0o700


def test_only_listed_origins_may_call_from_a_browser(server):
    def preflight(origin):
        headers = {"origin": origin, "access-control-request-method": "POST", "authorization": ""}
        return server.http.options("/v1/chat/completions", headers=headers).status_code

    assert (preflight("https://app.test"), preflight("https://other.test")) == (200, 400)


def test_a_proxy_may_keep_or_strip_the_root_path(server):
    assert [server.http.get(p).status_code for p in ("/llm/v1/models", "/v1/models")] == [200, 200]


@pytest.mark.parametrize(
    ("kwargs", "prompt"), [({}, "calm:Hello!"), ({"mood": "glad"}, "glad:Hello!")]
)
def test_a_request_overrides_the_servers_template_variables(server, kwargs, prompt):
    tokens = server.http.post("/tokenize", json={"messages": HELLO, "chat_template_kwargs": kwargs})
    assert server.http.post("/detokenize", json=tokens.json()).json() == {"prompt": prompt}


@pytest.mark.parametrize("max_tokens", [None, 50])
def test_the_servers_own_token_limit_caps_every_response(server, max_tokens):
    assert server.chat(max_tokens=max_tokens).json()["usage"]["completion_tokens"] == 3


def test_the_frontend_has_loaded_no_engine(server):
    (frontend,) = server.http.get("/dyn/status").json()["frontends"]
    libraries = Path(f"/proc/{frontend['pid']}/maps").read_text()
    assert "tokenizers" in libraries
    assert "torch" not in libraries
