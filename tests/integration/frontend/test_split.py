"""The prefill/decode split on `sim`, which fails a request that gets the wrong KV bytes."""

import json
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest

from tests.support.server import Server, run_dyn, wait_until
from tests.support.tiers import complete_greedily, make_prompt, sum_tier_stat, wait_for_tier_stat

pytestmark = pytest.mark.slow

LONG = 1001  # 62 full blocks
ALWAYS_RESTART = ("--dyn-crash-window", 0, "--dyn-stall-timeout", 2)
_seeds = count()


def make_new_prompt(num_tokens=LONG):
    return make_prompt(next(_seeds), num_tokens)


def list_workers(server, role):
    return [worker for worker in server.workers() if worker["role"] == role]


def count_running(server, role):
    return sum(rank["engine_running"] for w in list_workers(server, role) for rank in w["ranks"])


def explain_split(server, prompt, **fields):
    return server.http.post("/dyn/explain", json={"prompt": prompt, **fields}).json()["split"]


@pytest.fixture(scope="module")
def unsplit(start_sim):
    with start_sim("--step-ms", 0) as server:
        yield server.ready()


@pytest.fixture(scope="module")
def shared_server(start_sim):
    sizes = ("--dyn-prefill-workers", 1, "--dyn-workers", 2, "--dyn-kv-host-size", "30MiB")
    speed = ("--step-ms", 1, "--prefill-tokens-per-s", 5000)
    with start_sim(*sizes, *speed, *ALWAYS_RESTART) as server:
        yield server.ready()


@pytest.fixture
def server(shared_server):
    """The shared server, on which a test must leave no request and no pinned block."""
    shared_server.wait_until_all_ready()
    yield shared_server
    shared_server.wait_until_idle()
    wait_until(lambda: sum_tier_stat(shared_server, "host", "held_blocks") == 0)


def test_a_long_prompt_is_computed_once_by_the_prefill_worker(server, unsplit):
    prompt, splits = make_new_prompt(), server.model()["splits"]["split"]
    pulled = sum_tier_stat(server, "host", "pulled_blocks")
    explanation = explain_split(server, prompt)
    assert explanation["reason"] == "long"
    assert explanation["prefill"]["worker"] == list_workers(server, "prefill")[0]["id"]

    assert complete_greedily(server, prompt) == complete_greedily(unsplit, prompt)
    assert server.model()["splits"]["split"] == splits + 1
    wait_until(lambda: sum_tier_stat(server, "host", "pulled_blocks") == pulled + 62)

    wait_until(lambda: explain_split(server, prompt)["reason"] == "short")
    assert complete_greedily(server, prompt) == complete_greedily(unsplit, prompt)
    assert server.model()["splits"]["split"] == splits + 1


@pytest.mark.parametrize(
    ("num_tokens", "fields", "reason"),
    [(511, {}, "short"), (LONG, {"prompt_logprobs": 0}, "unsupported")],
)
def test_some_prompts_stay_on_the_decode_worker(server, unsplit, num_tokens, fields, reason):
    prompt, splits = make_new_prompt(num_tokens), server.model()["splits"]
    assert explain_split(server, prompt, **fields)["reason"] == reason
    found, expected = (complete_greedily(each, prompt, **fields) for each in (server, unsplit))
    assert found == expected
    assert server.model()["splits"] == splits


def test_several_choices_with_a_grammar_share_one_prefill(server, unsplit):
    prompt, splits = make_new_prompt(), server.model()["splits"]["split"]
    fields = {"n": 3, "seed": 1, "structured_outputs": {"regex": "[a-z]{8}"}}
    found, expected = (each.complete(prompt, **fields).json() for each in (server, unsplit))
    assert found["choices"] == expected["choices"]
    assert found["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
    assert server.model()["splits"]["split"] == splits + 1


@pytest.mark.parametrize(
    "fields",
    [
        {"kv_transfer_params": {"do_remote_prefill": True}},
        {"bootstrap_room": 1},
        {"disaggregated_params": {"request_type": "generation_only"}},
        {"dyn": {"handoff": "AA=="}},
    ],
    ids=str,
)
def test_a_client_cannot_supply_a_handoff(server, fields):
    assert server.complete("Hi", **fields).status_code == 400


def test_a_request_cannot_be_pinned_to_a_prefill_worker(server):
    response = server.complete("Hi", dyn={"worker": list_workers(server, "prefill")[0]["id"]})
    assert response.status_code == 400
    assert "is a prefill worker" in response.text


def test_a_client_that_leaves_during_the_prefill_leaves_nothing_behind(server):
    with server.unread_request("/v1/completions", prompt=make_new_prompt(8000)):
        wait_until(lambda: count_running(server, "prefill"))
    server.wait_until_idle()
    assert server.total("active_requests") == 0


@pytest.mark.parametrize(
    ("role", "signal_number"),
    [
        ("prefill", signal.SIGKILL),
        ("prefill", signal.SIGSTOP),
        ("prefill", signal.SIGTERM),
        ("decode", signal.SIGKILL),
        ("decode", signal.SIGTERM),
    ],
)
def test_losing_either_side_during_the_prefill_loses_no_request(
    server, unsplit, role, signal_number
):
    prompt = make_new_prompt(6000)
    with ThreadPoolExecutor() as client:
        response = client.submit(complete_greedily, server, prompt)
        wait_until(lambda: count_running(server, "prefill"))
        (victim,) = (w for w in list_workers(server, role) if w["ranks"][0]["active_requests"])
        os.kill(victim["pid"], signal_number)
        assert response.result()[0] == complete_greedily(unsplit, prompt)[0]
    wait_until(lambda: victim["pid"] not in [worker["pid"] for worker in server.workers()])


def test_the_split_comes_back_after_the_run_directory_is_deleted(server):
    (run_dir,) = server.folder.glob("dyn-*")
    shutil.rmtree(run_dir)

    def is_pulled():
        pulled = sum_tier_stat(server, "host", "served_blocks")
        complete_greedily(server, make_new_prompt())
        return sum_tier_stat(server, "host", "served_blocks") > pulled

    wait_until(is_pulled)
    assert "Traceback" not in server.log


def test_many_concurrent_prompts_get_their_own_kv(server, unsplit):
    shared = make_new_prompt(600)
    prompts = [shared * (n % 2) + make_new_prompt(600) for n in range(16)]
    with ThreadPoolExecutor(16) as clients:
        found = list(clients.map(lambda prompt: complete_greedily(server, prompt)[0], prompts))
    assert found == [complete_greedily(unsplit, prompt)[0] for prompt in prompts]


def test_the_prefill_workers_scale_by_their_own_load(start_sim):
    sizes = ("--dyn-prefill-workers", "1..2", "--dyn-workers", "1..2")
    speed = ("--step-ms", 1, "--prefill-tokens-per-s", 4000, "--dyn-scale-down-delay", 1)
    with start_sim(*sizes, *speed) as server, ThreadPoolExecutor() as clients:
        server.ready()

        def keep_asking():
            while "from 1 to 2 prefill workers" not in server.log:
                complete_greedily(server, make_new_prompt(), max_tokens=1)

        for client in [clients.submit(keep_asking) for _ in range(2)]:
            client.result()
        assert "decode workers" not in server.log
        server.wait_for_log("from 2 to 1 prefill workers")
        wait_for_tier_stat(server, "host", "pulled_blocks", 62)  # through the default host tier


def test_a_small_host_tier_stops_the_split_and_unloading_stops_both_roles(start_sim):
    sizes = ("--dyn-prefill-workers", "0..1", "--dyn-workers", "0..1", "--dyn-kv-host-blocks", 64)
    with start_sim(*sizes, "--step-ms", 0) as server:
        complete_greedily(server.ready(), make_new_prompt())
        wait_until(lambda: server.states() == ["ready"] * 2)
        assert explain_split(server, make_new_prompt())["reason"] == "long"
        complete_greedily(server, make_new_prompt(2000))
        assert server.model()["splits"]["oversized"] == 1
        server.wait_for_log("holds only 1024 tokens")
        assert server.command("unload").returncode == 0
        assert server.workers() == []


def test_pools_that_cannot_exchange_kv_are_rejected_at_the_start(model, tmp_path):
    pools = [
        {"name": "first", "dyn-role": "prefill", "block-size": 32},
        {"name": "second", "dyn-role": "decode"},
    ]
    (config := tmp_path / "pools.yaml").write_text(json.dumps({"backend": "sim", "pools": pools}))
    with Server(model, "--config", config) as server:
        assert server.exit_status() == 2
        assert "differ in block_size, with 32 for prefill and 16 for decode" in server.log


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--dyn-role", "prefill"), "has prefill workers, but no decode workers"),
        (("--dyn-prefill-workers", 1, "--dyn-role", "prefill"), "Remove one of them"),
        (("--dyn-prefill-workers", 1, "--no-dyn-kv-sharing"), "--no-dyn-kv-sharing is set"),
    ],
)
def test_a_split_that_cannot_work_is_rejected(model, flags, message):
    result = run_dyn("serve", model, "--backend", "sim", "--dry-run", *flags)
    assert result.returncode == 2
    assert message in result.stderr
