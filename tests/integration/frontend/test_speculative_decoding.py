"""The metrics and the log line of speculative decoding."""

import pytest

from tests.support.server import Server, wait_until

pytestmark = pytest.mark.slow


def test_the_metrics_and_the_log_line_count_drafts(start_sim):
    with start_sim("--step-ms", 0, "--dyn-log-speculation") as server:
        server.ready().complete("a")
        assert "\ndyn_spec_" not in server.http.get("/metrics").text

        # Steps of 4, 4 and 2 tokens: three drafts of 3, of which 3, 3 and 1 are kept.
        body = {"prompt": [5, 6], "max_tokens": 10, "dyn": {"sim": {"tokens_per_step": 4}}}
        server.http.post("/v1/completions", json=body, headers={"x-request-id": "job-7"})
        server.wait_for_log(
            "request=job-7 mean_acceptance_length=3.33 prompt_tokens=2 output_tokens=10"
        )
        wait_until(lambda: server.workers()[0]["ranks"][0]["speculation"])
        lines = [
            line
            for line in server.http.get("/metrics").text.splitlines()
            if line.startswith("dyn_spec_")
        ]
    assert {line.partition("{")[0]: round(float(line.split()[-1]), 2) for line in lines} == {
        "dyn_spec_drafts_total": 3,
        "dyn_spec_drafted_tokens_total": 9,
        "dyn_spec_accepted_tokens_total": 7,
        "dyn_spec_mean_acceptance_length": 3.33,
    }


def test_an_engine_that_reports_no_drafts_serves_with_a_warning(model):
    with Server(model, "--backend", "hello", "--dyn-log-speculation") as server:
        assert server.ready().chat().status_code == 200
        server.wait_for_log("--dyn-log-speculation will log nothing")
