"""What /dyn/explain, the headers and the metrics show of routing decisions."""

import pytest

from tests.support.chats import say
from tests.support.in_process import InProcessServer
from tests.support.plugins import FAULTY


def test_explain_shows_every_rank_and_reserves_nothing(sim):
    messages, pin = [say("user", "Explain this to me. " * 10)], {"worker": "worker-1", "dp_rank": 1}
    prompt_tokens = sim.chat(messages, dyn=pin).json()["usage"]["prompt_tokens"]
    first, second = (
        sim.http.post("/dyn/explain", json={"messages": messages}).json() for _ in range(2)
    )
    assert first == second
    assert (first["chosen"], first["prompt_tokens"]) == (pin, prompt_tokens)
    assert "Explain this to me." in first["prompt"]
    cheapest = min(first["ranks"], key=lambda rank: rank["cost"])
    assert (len(first["ranks"]), cheapest | pin) == (4, cheapest)
    held = (prompt_tokens - 1) // 16 * 16
    assert cheapest["overlap_tokens"] == {"device": held, "open": 0, "host": 0, "disk": 0}
    assert cheapest["load"] == {"requests": 0, "prefill_tokens": 0, "context_tokens": 0}


def test_explain_takes_one_plain_prompt_too(sim):
    assert sim.http.post("/dyn/explain", json={"prompt": "a b"}).json()["prompt"] == "a b"
    assert sim.http.post("/dyn/explain", json={"prompt": ["a", "b"]}).status_code == 400


@pytest.mark.slow
def test_an_engine_without_events_is_routed_by_prediction_and_dyn_says_so(start_sim):
    with start_sim("--step-ms", 0, "-dp", 3, "--no-cache-events") as server:
        responses = [server.ready().complete([5] * 100) for _ in range(3)]
        assert len({response.headers["x-dyn-dp-rank"] for response in responses}) == 1
        assert server.workers()[0]["engine"]["cache_knowledge"] == "predicted"
        assert (
            server.total("predicted_cached_tokens") == server.total("actual_cached_tokens") == 192
        )
        server.wait_for_log("so the router predicts what it holds")


def test_events_that_do_not_match_the_cache_raise_a_warning_and_a_metric(card, monkeypatch):
    monkeypatch.setenv("FAULTS", "no_events")
    with InProcessServer(card, start=FAULTY.start) as server:
        for _ in range(32):
            server.complete([5] * 100, max_tokens=1)
        server.wait_for_log("worker-0 rank 0 does not hold what the router expects")
        metrics, labels = server.http.get("/metrics").text, '{dp_rank="0",worker="worker-0"}'
    assert f"dyn_cache_drift{labels} 1.0" in metrics
    assert f"dyn_predicted_cached_tokens_total{labels} 0.0" in metrics
    assert f"dyn_actual_cached_tokens_total{labels} {31 * 96}.0" in metrics


def test_a_request_for_prompt_logprobs_expects_no_cache_hit(sim):
    sim.complete([9] * 99, max_tokens=1)
    response = sim.complete([9] * 99, max_tokens=1, prompt_logprobs=0)
    assert response.headers["x-dyn-expected-cached-tokens"] == "0"
