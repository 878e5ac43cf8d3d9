from concurrent.futures import ThreadPoolExecutor

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.server import HELLO, wait_until

pytestmark = pytest.mark.slow


def target(response):
    return response.headers["x-dyn-worker"], int(response.headers["x-dyn-dp-rank"])


def cached_tokens(response):
    return response.json()["usage"]["prompt_tokens_details"]["cached_tokens"]


def samples(server):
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
        assert target(response) == pin
        assert cached_tokens(response) == (earlier["usage"]["total_tokens"] - 1) // 16 * 16
    assert cached_tokens(sim.chat(messages, cache_salt=str(pin))) == 0


def test_concurrent_answers_do_not_mix_and_leave_no_load(sim):
    def text(n):
        return sim.chat(dyn={"sim": {"reply": f"reply {n} " * 9}}).json()["choices"][0]["message"]

    with ThreadPoolExecutor(16) as threads:
        assert [m["content"] for m in threads.map(text, range(64))] == [
            f"reply {n} " * 9 for n in range(64)
        ]
    sim.wait_until_idle()


def test_the_index_follows_eviction(start_sim):
    with start_sim("--step-ms", 0, "--num-blocks", 8) as server:
        server.ready()
        for token in (5, 6, 7):
            server.complete([token] * 65, max_tokens=1)
        assert server.total("cached_blocks") == 7
        assert cached_tokens(server.complete([5] * 65, max_tokens=1)) == 0


def test_metrics_count_what_was_served(start_sim):
    with start_sim("--served-model-name", "red", "--step-ms", 0) as server:
        usage = server.ready().chat(max_tokens=5).json()["usage"]
        server.chat(max_tokens=0)
        expected = {
            ("dyn_requests_total", "/v1/chat/completions", "200"): 1,
            ("dyn_requests_total", "/v1/chat/completions", "400"): 1,
            ("dyn_prompt_tokens_total", "red"): usage["prompt_tokens"],
            ("dyn_completion_tokens_total", "red"): 5,
            ("dyn_time_to_first_token_seconds_count", "red"): 1,
            ("dyn_worker_ready", "worker-0"): 1,
        }
        # A request is counted after its last byte has gone.
        wait_until(lambda: expected.items() <= samples(server).items())
        assert all(name.startswith("dyn_") for name, *_ in samples(server))


class TestAClientThatLeaves:
    """One sequence at a time. Left alone, each of these would run for over five minutes."""

    @pytest.fixture(scope="class")
    @staticmethod
    def server(start_sim):
        pace = ("--step-ms", 50, "--prefill-tokens-per-s", 20, "--max-num-batched-tokens", 2)
        with start_sim("--max-num-seqs", 1, *pace) as server:
            yield server.ready()

    @staticmethod
    def send(server, prompt_tokens, stream):
        fields = {"max_tokens": 8192 - prompt_tokens, "ignore_eos": True, "stream": stream}
        return server.unanswered("/v1/completions", prompt=[5] * prompt_tokens, **fields)

    @pytest.mark.parametrize("stream", [True, False])
    @pytest.mark.parametrize(
        "prompt_tokens", [pytest.param(8000, id="prefill"), pytest.param(1, id="decode")]
    )
    def test_while_running(self, server, stream, prompt_tokens):
        with self.send(server, prompt_tokens, stream):
            wait_until(lambda: server.total("engine_running"))
            assert server.total("active_requests") == 1
        server.wait_until_idle()

    @pytest.mark.parametrize("stream", [True, False])
    def test_while_queued(self, server, stream):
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
