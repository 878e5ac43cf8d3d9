"""Routing by cached prefix, the metrics of served requests, and clients that disconnect."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.in_process import InProcessServer
from tests.support.server import HELLO, wait_until


def get_target(response):
    return response.headers["x-dyn-worker"], int(response.headers["x-dyn-dp-rank"])


def get_cached_tokens(response):
    return response.json()["usage"]["prompt_tokens_details"]["cached_tokens"]


def read_samples(server):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


@pytest.mark.parametrize("pin", [("worker-0", 1), ("worker-1", 0)])
def test_follow_ups_go_to_the_rank_that_holds_their_prefix(sim, pin):
    messages = [{"role": "user", "content": f"Tell me of {pin}. " * 10}]
    response = sim.chat(messages, dyn={"worker": pin[0], "dp_rank": pin[1]})
    for _ in range(3):
        earlier = response.json()
        messages += [earlier["choices"][0]["message"], *HELLO]
        response = sim.chat(messages)
        assert get_target(response) == pin
        assert get_cached_tokens(response) == (earlier["usage"]["total_tokens"] - 1) // 16 * 16
    assert get_cached_tokens(sim.chat(messages, cache_salt=str(pin))) == 0


def test_concurrent_responses_do_not_mix_and_leave_no_load(sim):
    def get_message(n):
        return sim.chat(dyn={"sim": {"reply": f"reply {n} " * 9}}).json()["choices"][0]["message"]

    with ThreadPoolExecutor(16) as threads:
        assert [m["content"] for m in threads.map(get_message, range(64))] == [
            f"reply {n} " * 9 for n in range(64)
        ]
    sim.wait_until_idle()


def test_the_index_follows_eviction(card):
    with InProcessServer(card, engine_flags=("--step-ms", 0, "--num-blocks", 8)) as server:
        for token in (5, 6, 7):
            server.complete([token] * 65, max_tokens=1)
        assert server.total("cached_blocks") == 7
        assert get_cached_tokens(server.complete([5] * 65, max_tokens=1)) == 0


def test_metrics_count_what_was_served(card):
    with InProcessServer(card) as server:
        usage = server.chat(max_tokens=5).json()["usage"]
        server.chat(max_tokens=0)
        expected = {
            ("dyn_requests_total", "/v1/chat/completions", "200"): 1,
            ("dyn_requests_total", "/v1/chat/completions", "400"): 1,
            ("dyn_prompt_tokens_total", card.name): usage["prompt_tokens"],
            ("dyn_completion_tokens_total", card.name): 5,
            ("dyn_time_to_first_token_seconds_count", card.name): 1,
            ("dyn_worker_ready", "worker-0"): 1,
        }
        # A request is counted after its last byte has been sent.
        wait_until(lambda: expected.items() <= read_samples(server).items())
        assert all(name.startswith("dyn_") for name, *_ in read_samples(server))


class TestAClientThatDisconnects:
    """The engine runs one sequence at a time, and each would take over five minutes."""

    @pytest.fixture(scope="class")
    @staticmethod
    def server(card):
        pace = ("--step-ms", 50, "--prefill-tokens-per-s", 20, "--max-num-batched-tokens", 2)
        with InProcessServer(card, engine_flags=("--max-num-seqs", 1, *pace)) as server:
            yield server

    @staticmethod
    def send(server, prompt_tokens, stream):
        fields = {"max_tokens": 8192 - prompt_tokens, "ignore_eos": True, "stream": stream}
        return server.unread_request("/v1/completions", prompt=[5] * prompt_tokens, **fields)

    @pytest.mark.parametrize("stream", [True, False])
    @pytest.mark.parametrize(
        "prompt_tokens", [pytest.param(8000, id="prefill"), pytest.param(1, id="decode")]
    )
    def test_its_running_request_is_aborted(self, server, stream, prompt_tokens):
        with self.send(server, prompt_tokens, stream):
            wait_until(lambda: server.total("engine_running"))
            assert server.total("active_requests") == 1
        server.wait_until_idle()

    @pytest.mark.parametrize("stream", [True, False])
    def test_its_queued_request_is_aborted(self, server, stream):
        with self.send(server, 1, stream):
            with self.send(server, 1, stream):
                wait_until(lambda: server.total("engine_waiting"))
            wait_until(lambda: not server.total("engine_waiting"))
            assert (server.total("engine_running"), server.total("active_requests")) == (1, 1)
        server.wait_until_idle()

    def test_a_stop_string_frees_the_engine_too(self, server):
        body = server.complete([5], max_tokens=8000, ignore_eos=True, stop=" ").json()
        assert body["usage"]["completion_tokens"] == 1
        server.wait_until_idle()
