"""The request log, traces, latency histograms and the routes that operators use."""

import json
import re
import secrets

import httpx
import jsonschema
import pytest
from prometheus_client.parser import text_string_to_metric_families

from dyn_cli import __version__
from tests.support.in_process import InProcessServer
from tests.support.otlp import (
    QUICK_EXPORT,
    make_trace_headers,
    receive_over_grpc,
    receive_over_http,
)
from tests.support.server import HELLO, free_port, read_events, run_dyn, wait_until
from tests.support.tiers import complete_greedily, explain_overlap, make_prompt

pytestmark = pytest.mark.slow

ADMIN = {"authorization": "Bearer the-admin-key"}
LONG = {"ignore_eos": True, "max_tokens": 150}


@pytest.fixture(scope="module")
def receiver():
    with receive_over_grpc() as (collector, address):
        collector.address = address
        yield collector


@pytest.fixture(scope="module")
def server(start_sim, receiver):
    flags = ("--served-model-name", "red", "--dyn-workers", 2, "--dyn-frontends", 2)
    flags += ("--dyn-log-requests", "all", "--dyn-log-format", "json")
    flags += ("--otlp-traces-endpoint", f"grpc://{receiver.address}")
    with start_sim(*flags, "--dyn-admin-key", "the-admin-key", env=QUICK_EXPORT) as server:
        yield server.ready()


def find_log_entry(server, request_id):
    def find():
        lines = (line for line in server.log.splitlines() if request_id in line)
        return [json.loads(line) for line in lines]

    (entry,) = wait_until(find)
    return entry


def read_samples(server):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    return [sample for family in families for sample in family.samples]


def test_a_request_gets_one_log_line_without_its_text(server):
    response = server.chat([{"role": "user", "content": "zebra " * 40}], max_tokens=7)
    entry, body = find_log_entry(server, response.headers["x-request-id"]), response.json()
    assert (entry["status"], entry["model"], entry["completion_tokens"]) == (200, "red", 7)
    assert entry["worker"] == response.headers["x-dyn-worker"]
    assert entry["prompt_tokens"] == body["usage"]["prompt_tokens"]
    assert entry["queue_ms"] <= entry["first_token_ms"] <= entry["duration_ms"]
    assert "zebra" not in server.log
    assert body["choices"][0]["message"]["content"] not in server.log


def test_by_default_only_failed_requests_are_logged(card, caplog):
    caplog.set_level("INFO", "dyn_cli")
    with InProcessServer(card) as server:
        assert server.chat(max_tokens=1).is_success
        request_id = server.chat(temperature="zebra").headers["x-request-id"]
        wait_until(lambda: request_id in server.log)
        assert re.fullmatch(
            f"request: id={request_id} method=POST route=/v1/chat/completions status=400 "
            r"error=InvalidRequest param=temperature model=model duration_ms=[\d.]+",
            server.log,
        )


def test_a_trace_has_the_stages_of_a_migrated_request(server, receiver):
    trace, body = secrets.token_hex(16), {"messages": HELLO, "stream": True, **LONG}
    headers = make_trace_headers(trace)
    with server.http.stream("POST", "/v1/chat/completions", json=body, headers=headers) as response:
        events = read_events(response)
        next(events)
        killed = server.signal_busy_worker()["id"]
        assert list(events)[-1] == "[DONE]"
    request, stages = receiver.wait_for_request(trace)
    assert (request.name, request.service) == ("chat red", "dyn")
    assert request.attributes["gen_ai.usage.output_tokens"] == 150
    attempt = ["routing", "prefill", "decode"]
    assert [s.name for s in stages] == ["preprocessing", "queue", *attempt, "migration", *attempt]
    first, second = (s.attributes["dyn.worker"] for s in stages if s.name == "decode")
    assert first == killed != second
    assert all(request.start <= stage.start <= stage.end <= request.end for stage in stages)
    assert find_log_entry(server, response.headers["x-request-id"])["migrations"] == 1
    server.wait_until_all_ready()


def test_the_standard_variables_configure_tracing_and_the_client_decides_on_sampling(start_sim):
    unsampled, sampled = secrets.token_hex(16), secrets.token_hex(16)
    with receive_over_http() as (collector, url):
        env = {"OTEL_EXPORTER_OTLP_ENDPOINT": url, "OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf"}
        with start_sim("--step-ms", 0, env=env | {"OTEL_SERVICE_NAME": "mine"}) as server:
            for headers in (make_trace_headers(unsampled, "00"), make_trace_headers(sampled)):
                server.ready().http.post("/v1/completions", json={"prompt": []}, headers=headers)
            assert server.stop() == 0  # which must send the spans that are left
    (span,) = collector.spans
    assert (span.trace, span.service, span.name) == (sampled, "mine", "POST /v1/completions")
    assert span.attributes["error.type"] == "InvalidRequest"


def test_the_histograms_count_each_gap_between_tokens_and_each_wait(server):
    def count(name):
        return sum(sample.value for sample in read_samples(server) if sample.name == name)

    names = "dyn_inter_token_latency_seconds_count", "dyn_queue_time_seconds_count"
    gaps, waits = map(count, names)
    server.chat(n=2, ignore_eos=True, max_tokens=11)
    assert list(map(count, names)) == [gaps + 20, waits + 1]


def test_version_and_load(server):
    assert server.http.get("/version").json()["version"] == __version__
    with server.stream(after=1, n=3, **LONG):
        assert server.http.get("/load").json() == {"server_load": 3}
    wait_until(lambda: server.http.get("/load").json() == {"server_load": 0})


def test_the_openapi_document_describes_the_routes_and_their_bodies(server):
    document = server.http.get("/openapi.json").json()
    assert set(document["paths"]["/v1/responses/{id}"]) == {"get", "delete"}
    content = document["paths"]["/v1/chat/completions"]["post"]["requestBody"]["content"]
    validator = jsonschema.Draft202012Validator(document | content["application/json"]["schema"])
    assert validator.is_valid({"messages": HELLO, "temperature": 0.5})
    assert not validator.is_valid({"messages": HELLO, "temperature": "warm"})
    assert not validator.is_valid({"messages": HELLO, "stream_options": {"include_usage": 5}})
    assert not [name for name in document["components"]["schemas"] if name.startswith("_")]


def test_resetting_the_prefix_cache_clears_the_engines_and_the_routers(server):
    prompt, pin = make_prompt(0, 161), {"dyn": {"worker": "worker-0"}}
    complete_greedily(server, prompt, **pin)
    assert server.http.post("/reset_prefix_cache").status_code == 401
    with server.stream(after=1, **LONG, **pin):
        assert server.http.post("/reset_prefix_cache", headers=ADMIN).json() == {
            "success": False,
            "not_reset": ["worker-0"],
        }
    server.wait_until_idle()
    assert explain_overlap(server, prompt)["device"] == 160
    for options in ({"params": {"modle": "red"}}, {"json": {"model": "red"}}):
        assert server.http.post("/reset_prefix_cache", headers=ADMIN, **options).status_code == 400
    assert server.http.post("/reset_prefix_cache", headers=ADMIN).json() == {"success": True}
    wait_until(lambda: server.total("cached_blocks") == 0)
    assert [complete_greedily(server, prompt, **pin)[1] for _ in range(2)] == [0, 160]


def test_the_log_level_hides_less_severe_lines(start_sim):
    with start_sim("--dyn-log-level", "WARNING", "--dyn-log-format", "json") as server:
        server.ready()
        with server.stream(after=1, **LONG):
            server.signal_busy_worker()
        server.wait_for_log('"warning"')
        assert '"info"' not in server.log
        server.http.get("/no/such/route")
        server.wait_for_log("path=/no/such/route")


def test_a_collector_that_is_down_gives_a_warning_and_bad_settings_an_error(start_sim):
    flags = ("--otlp-traces-endpoint", f"127.0.0.1:{free_port()}")
    with start_sim(*flags, env=QUICK_EXPORT | {"OTEL_EXPORTER_OTLP_TIMEOUT": 1}) as server:
        server.ready().chat(max_tokens=1)
        server.wait_for_log("Warning: Traces may be lost")
        assert server.stop() == 0
    with start_sim(*flags, env={"OTEL_PROPAGATORS": "unknown"}) as server:
        assert server.exit_status() == 2
        assert "OpenTelemetry rejects its settings" in server.log


def test_a_detached_servers_log_is_rotated_by_size_and_at_a_restart(model, tmp_path):
    env, log = {"DYN_STATE_DIR": tmp_path}, tmp_path / "red.log"
    flags = ("--backend", "sim", "--port", 0, "--dyn-name", "red", "--dyn-detach")
    log.write_text("The earlier run.\n")
    assert run_dyn("serve", model, *flags, "--no-such-flag", env=env).returncode == 2
    started = run_dyn("serve", model, *flags, "--dyn-log-max-size", "64KiB", env=env)
    try:
        assert started.returncode == 0, started.stderr
        assert (tmp_path / "red.log.1").read_text() == "The earlier run.\n"
        with httpx.Client(base_url=started.stdout.strip(), trust_env=False) as http:
            ids = [http.get("/no/such/route").headers["x-request-id"] for _ in range(700)]
            wait_until((tmp_path / "red.log.2").exists)
            ids.append(http.get("/no/such/route").headers["x-request-id"])
    finally:
        run_dyn("stop", env=env)
    text = (tmp_path / "red.log.1").read_text() + log.read_text()
    assert re.findall(r"request: id=(\w+)", text) == ids
    assert ids[-1] in run_dyn("logs", env=env).stdout
