"""Two frontends on one port, over workers with a host tier."""

import json
import os
import re
import signal
from collections import Counter

import httpx
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.engines import ROOT
from tests.support.server import wait_until

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server(start_sim):
    flags = ("--dyn-frontends", 2, "--dyn-workers", 2, "--dyn-kv-host-size", "1MiB")
    with start_sim(*flags, "--step-ms", 0, "--dyn-stall-timeout", 60) as server:
        server.ready()
        # Each frontend serves three requests, while the other cannot.
        for frontend in server.http.get("/dyn/status").json()["frontends"]:
            (other := psutil.Process(frontend["pid"])).suspend()
            for _ in range(3):
                body = {"prompt": [5] * 40, "max_tokens": 2}
                assert httpx.post(
                    f"{server.url}/v1/completions", json=body, trust_env=False
                ).is_success
            other.resume()
        yield server


def read_samples(server):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    return [sample for family in families for sample in family.samples]


def test_status_and_metrics_cover_the_whole_server(server):
    assert (server.total("requests"), server.total("output_tokens")) == (6, 12)
    values = Counter()
    for sample in read_samples(server):
        values[sample.name, sample.labels.get("route"), sample.labels.get("frontend")] += (
            sample.value
        )
    for frontend in ("frontend-0", "frontend-1"):
        assert values["dyn_requests_total", "/v1/completions", frontend] == 3
        assert values["dyn_completion_tokens_total", None, frontend] == 6
        assert values["dyn_output_tokens_total", None, frontend] == 6
        assert values["dyn_time_to_first_token_seconds_count", None, frontend] == 3
    assert values["dyn_worker_ready", None, None] == 2


def test_the_dashboards_queries_use_live_metrics_and_labels(server):
    labels = {sample.name: set(sample.labels) for sample in read_samples(server)}
    panels = json.loads((ROOT / "configs/grafana.json").read_text())["panels"]
    for target in (target for panel in panels for target in panel["targets"]):
        query = target["expr"]
        grouped = {name for by in re.findall(r"by \((.*?)\)", query) for name in by.split(", ")}
        assert set(re.findall(r"{{(\w+)}}", target["legendFormat"])) <= grouped
        names = re.findall(r"dyn_\w+", query)
        assert names
        for name in names:
            assert grouped | set(re.findall(r"(\w+)=~?\"", query)) <= labels[name]


def test_frontends_share_stored_responses(server):
    previous_id = None
    for frontend in server.http.get("/dyn/status").json()["frontends"]:
        (other := psutil.Process(frontend["pid"])).suspend()
        body = {"input": "Hi", "max_output_tokens": 2, "previous_response_id": previous_id}
        response = httpx.post(f"{server.url}/v1/responses", json=body, trust_env=False)
        other.resume()
        previous_id = response.json()["id"]
    items = server.http.get(f"/v1/responses/{previous_id}/input_items").json()["data"]
    assert [item["role"] for item in items] == ["user", "assistant", "user"]


def test_the_port_keeps_serving_and_responses_stay_stored_while_frontends_restart(server):
    def list_pids():
        status = httpx.get(f"{server.url}/dyn/status", trust_env=False).json()
        return {frontend["pid"] for frontend in status["frontends"]}

    stored = server.http.post("/v1/responses", json={"input": "Hi", "max_output_tokens": 2}).json()
    for dead in list_pids():
        os.kill(dead, signal.SIGKILL)
        wait_until(lambda dead=dead: not psutil.pid_exists(dead))
        wait_until(lambda dead=dead: len(list_pids() - {dead}) == 2)
    assert "was killed by SIGKILL" in server.log
    url = f"{server.url}/v1/responses/{stored['id']}"
    assert httpx.get(url, trust_env=False).json() == stored
