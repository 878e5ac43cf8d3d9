"""While every rank is full, requests wait in the frontend, and are routed when there is room."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from msgspec.structs import replace

from dyn_cli.backends import sim
from tests.support.in_process import InProcessServer
from tests.support.server import wait_until

ENDLESS = {"prompt": "a", "ignore_eos": True, "max_tokens": 8000}


@pytest.mark.slow
def test_new_workers_take_the_requests_that_were_waiting(start_sim):
    with start_sim("--max-num-seqs", 2, "--step-ms", 50) as server, ExitStack() as stack:
        for _ in range(8):
            stack.enter_context(server.ready().unread_request("/v1/completions", **ENDLESS))
        wait_until(lambda: (server.model()["held"], server.total("engine_waiting")) == (5, 1))
        assert server.command("scale", 4).returncode == 0
        wait_until(lambda: server.total("engine_running") == 8)
        assert server.model()["moves"] == {"crash": 0, "drain": 0}
        stack.close()
        server.wait_until_idle()
        assert server.http.get("/dyn/status").json()["queued"] == 0


def test_keys_take_turns_and_priority_orders_the_requests_of_one_key(card):
    started = []

    def start(launch):
        engine = sim.BACKEND.start(launch)
        generate = engine.generate
        engine.info = replace(engine.info, refusals={"priority": "It has no priority queue."})

        def record(request):
            started.append((request.token_ids[0], request.sampling.priority))
            return generate(request)

        engine.generate = record
        return engine

    def send(key, token, priority):
        body = {"prompt": [token], "max_tokens": 2, "priority": priority}
        return server.http.post("/v1/completions", json=body, headers={"x-api-key": key})

    requests = [("a", 11, 0), ("a", 12, 0), ("a", 13, -1), ("a", 14, 0), ("b", 21, 5), ("b", 22, 5)]
    flags = ("--api-key", "a", "b", "--dyn-max-queue", 5)
    with (
        InProcessServer(card, *flags, engine_flags=("--max-num-seqs", 1), start=start) as server,
        ThreadPoolExecutor(len(requests)) as clients,
    ):
        # The first priority that differs makes the frontend recall what waits in the engine.
        assert send("a", 1, 1).is_success
        started.clear()
        server.http.headers["x-api-key"] = "a"
        with server.http.stream("POST", "/v1/completions", json=ENDLESS | {"n": 2, "stream": True}):
            responses = []
            for request in requests:
                responses.append(clients.submit(send, *request))
                wait_until(lambda: server.model()["held"] == len(responses))
            # The queue was full before the second key came, and that key still got its share.
            assert [send(key, 1, 0).status_code for key in "ab"] == [429, 429]
        assert {response.result().status_code for response in responses} == {200}
    assert started[2:] == [(token, 0) for token in (13, 21, 11, 22, 12, 14)]


def test_held_requests_survive_a_crash_and_end_with_their_clients(card):
    engine_flags = ("--max-num-seqs", 1, "--step-ms", 5)
    with (
        InProcessServer(card, engine_flags=engine_flags) as server,
        ThreadPoolExecutor() as clients,
    ):
        with server.unread_request("/v1/completions", **ENDLESS, n=4):
            wait_until(lambda: server.model()["held"] == 2)
            response = clients.submit(server.complete, "b", max_tokens=2)
            wait_until(lambda: server.model()["held"] == 3)
            server.crash_worker()
            wait_until(lambda: server.model()["moves"]["crash"] == 2)
        assert response.result().status_code == 200
        assert server.model()["held"] == 0
