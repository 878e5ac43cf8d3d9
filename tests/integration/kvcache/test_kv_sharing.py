"""Workers pull prefixes from each other. `sim` fails a request that loads the wrong bytes."""

import os
import signal
from itertools import count

import pytest

from tests.support.server import join_text, read_events, wait_until
from tests.support.tiers import complete_greedily, make_prompt, sum_tier_stat, wait_for_tier_stat

pytestmark = pytest.mark.slow

CACHED = 2000  # 125 blocks
_seeds = count()


@pytest.fixture(scope="module")
def shared_server(start_sim):
    flags = ("--dyn-workers", 2, "--dyn-kv-host-size", "20MiB", "--dyn-crash-window", 0)
    with start_sim(*flags, "--step-ms", 2, "--prefill-tokens-per-s", 10_000) as server:
        yield server.ready()


@pytest.fixture
def server(shared_server):
    shared_server.wait_until_all_ready()
    yield shared_server
    wait_until(lambda: sum_tier_stat(shared_server, "host", "held_blocks") == 0)


def pin(number):
    return {"dyn": {"worker": f"worker-{number}"}}


def explain(server, prompt, **fields):
    return server.http.post("/dyn/explain", json={"prompt": prompt, **fields}).json()["ranks"][1]


def compute_on_first_worker(server):
    """Return a new prompt and its output, once the router knows of its blocks in host memory."""
    prompt = make_prompt(next(_seeds), CACHED + 1)
    output, _ = complete_greedily(server, prompt, **pin(0))
    wait_until(lambda: explain(server, prompt)["overlap_tokens"].get("peer") == CACHED)
    return prompt, output


def test_a_worker_pulls_the_prefix_that_another_has(server):
    pulled = sum_tier_stat(server, "host", "pulled_blocks")
    prompt, output = compute_on_first_worker(server)
    assert explain(server, prompt)["peer"] == {"worker": "worker-0", "dp_rank": 0}
    assert complete_greedily(server, prompt, **pin(1)) == (output, CACHED)
    wait_for_tier_stat(server, "host", "served_blocks", 125)
    wait_until(lambda: sum_tier_stat(server, "host", "pulled_blocks") == pulled + 125)


def test_no_prefix_is_pulled_across_cache_salts(server):
    prompt, output = compute_on_first_worker(server)
    assert complete_greedily(server, prompt, cache_salt="other", **pin(1)) == (output, 0)


def test_a_pull_from_a_frozen_worker_is_a_cache_miss(server):
    prompt, output = compute_on_first_worker(server)
    frozen = server.workers()[0]["pid"]
    os.kill(frozen, signal.SIGSTOP)
    try:
        assert complete_greedily(server, prompt, **pin(1)) == (output, 0)
    finally:
        os.kill(frozen, signal.SIGKILL)
    wait_for_tier_stat(server, "host", "failed_pulls", 1)
    wait_until(lambda: frozen not in [worker["pid"] for worker in server.workers()])


def test_a_request_takes_its_kv_along_from_a_draining_worker(start_sim):
    flags = ("--dyn-workers", 2, "--dyn-kv-host-size", "20MiB")
    messages = [{"role": "user", "content": "word " * CACHED}]
    fields = {"ignore_eos": True, "max_tokens": 200}
    with start_sim(*flags) as server, server.ready().stream(messages, **fields) as events:
        wait_until(lambda: server.total("host_blocks") >= 125)
        server.signal_busy_worker(signal.SIGTERM)
        assert len(join_text(events).split()) == 200
        wait_for_tier_stat(server, "host", "pulled_blocks", 125)


def test_a_migrating_request_does_not_pull_from_the_worker_that_crashed(server):
    prompt, _ = compute_on_first_worker(server)
    survivor = server.workers()[1]["id"]

    def count_failed_pulls():
        (worker,) = (each for each in server.workers() if each["id"] == survivor)
        return worker["ranks"][0]["tiers"]["host"].get("failed_pulls", 0)

    before, body = count_failed_pulls(), {"prompt": prompt, "ignore_eos": True, "stream": True}
    with server.http.stream("POST", "/v1/completions", json=body | {"max_tokens": 800}) as response:
        events = read_events(response)
        next(events)
        assert server.signal_busy_worker()["id"] != survivor
        assert [*events][-1] == "[DONE]"
    assert count_failed_pulls() == before
