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


def test_the_port_keeps_serving_while_a_frontend_restarts(server):
    def list_pids():
        status = httpx.get(f"{server.url}/dyn/status", trust_env=False).json()
        return {frontend["pid"] for frontend in status["frontends"]}

    os.kill(dead := min(list_pids()), signal.SIGKILL)
    server.wait_for_log("was killed by SIGKILL")
    wait_until(lambda: len(list_pids() - {dead}) == 2)
