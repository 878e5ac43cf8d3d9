"""Traces and cache resets on real engines, which must share a network with the OTLP receiver."""

import secrets
from contextlib import closing

import pytest

from tests.support.engines import SGLANG, VLLM, ForkServer
from tests.support.otlp import QUICK_EXPORT, make_trace_headers, receive_over_grpc
from tests.support.server import Server, wait_until
from tests.support.tiers import complete_greedily, explain_overlap, make_prompt
from tests.support.tiny_models import FOR_ENGINES, make_tiny_model

pytestmark = pytest.mark.engine

PROMPT = make_prompt(0, 65)


@pytest.mark.parametrize("engine", [VLLM, SGLANG], ids=str)
def test_a_request_is_traced_and_the_prefix_cache_is_reset(engine, tmp_path):
    make_tiny_model(tmp_path, **FOR_ENGINES)
    with receive_over_grpc() as (collector, address), closing(ForkServer(engine, ())) as forks:
        flags = ("--backend", engine.name, "--dyn-python", forks.python, *engine.flags)
        flags += ("--otlp-traces-endpoint", address, "--dyn-admin-key", "the-admin-key")
        with Server(tmp_path, *flags, env=engine.env | QUICK_EXPORT) as server:
            trace, body = secrets.token_hex(16), {"prompt": PROMPT, "max_tokens": 3}
            server.ready().http.post(
                "/v1/completions", json=body, headers=make_trace_headers(trace)
            )
            assert (
                collector.wait_for_request(trace)[0].attributes["gen_ai.usage.input_tokens"] == 65
            )
            if engine is VLLM:  # SGLang's test environment has no OpenTelemetry SDK.
                wait_until(
                    lambda: "llm_request" in [s.name for s in collector.wait_for_request(trace)[1]]
                )

            assert complete_greedily(server, PROMPT)[1] == 64
            admin = {"authorization": "Bearer the-admin-key"}
            wait_until(
                lambda: server.http.post("/reset_prefix_cache", headers=admin).json()["success"]
            )
            assert explain_overlap(server, PROMPT)["device"] == 0
            assert complete_greedily(server, PROMPT)[1] == 0
            wait_until(lambda: explain_overlap(server, PROMPT)["device"] == 64)
