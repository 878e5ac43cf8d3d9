"""Whole servers on `sim` that scale by their load, unload their models, and swap them on a GPU."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.load import under_load
from tests.support.server import Server, run_dyn, wait_until
from tests.support.tiers import complete_greedily, disk_flags, make_prompt

pytestmark = pytest.mark.slow

RED = ("--served-model-name", "red")
QUICK = ("--dyn-scale-down-delay", 1, "--dyn-idle-timeout", 1)
ONE_GPU = {"CUDA_VISIBLE_DEVICES": "0"}


def get_model_states(server):
    return {m["names"][0]: m["state"] for m in server.http.get("/dyn/status").json()["models"]}


def write_pools(directory, red=None, blue=None):
    pools = [
        {"name": name, "served-model-name": name, **(settings or {})}
        for name, settings in (("red", red), ("blue", blue))
    ]
    shared = {"backend": "sim", "tensor-parallel-size": 1, "dyn-workers": "0..1", "step-ms": 2}
    (path := directory / "pools.yaml").write_text(json.dumps(shared | {"pools": pools}))
    return path


def test_from_zero_to_four_workers_and_back_under_load(start_sim):
    with start_sim(*RED, *QUICK, "--dyn-workers", "0..4", "--max-num-seqs", 1) as server:
        assert server.ready().workers() == []
        assert server.health() == 200
        assert [model["id"] for model in server.http.get("/v1/models").json()["data"]] == ["red"]
        assert server.http.post("/tokenize", json={"prompt": "Hello"}).is_success
        assert "model red: asleep" in server.command("status").stdout
        assert "Scaling" not in server.log

        with under_load(server):
            wait_until(lambda: server.states() == ["ready"] * 4)
            wanted = re.search(r"dyn_wanted_workers\S+ (\S+)", server.http.get("/metrics").text)
            assert float(wanted[1]) > 1
        wait_until(lambda: not server.workers())
        assert "from 0 to 1 workers: a request is waiting" in server.log
        assert re.search(r"to 4 workers: decoding needs \d", server.log)
        assert get_model_states(server) == {"red": "asleep"}
        assert server.chat(max_tokens=2).is_success


def test_dyn_scale_pins_the_number_and_a_range_frees_it(start_sim):
    with start_sim(*RED, *QUICK, "--dyn-workers", "0..2") as server:
        assert server.ready().command("scale", 3).returncode == 0
        assert "always has a worker" in server.command("unload").stderr
        assert server.states() == ["ready"] * 3
        with under_load(server):  # Shrinking moves the open requests.
            assert server.command("scale", "1..3").returncode == 0
            wait_until(lambda: len(server.workers()) == 1)
        assert server.command("scale", "0..3").returncode == 0
        wait_until(lambda: not server.workers())


@pytest.mark.parametrize("sleep_settings", [{}, {"wake-s": 0.1}], ids=["exit", "sleep"])
def test_two_busy_models_take_turns_on_one_gpu(model, tmp_path, sleep_settings):
    config = write_pools(tmp_path, sleep_settings, sleep_settings)
    with Server(model, "--config", config, env=ONE_GPU) as server:
        server.ready()

        def count_turns(name):
            return server.log.count(f"Scaling {name} from 0 to 1")

        def keep_asking(name):
            texts = set()
            while not texts or min(map(count_turns, ("red", "blue"))) < 3:
                response = server.chat(model=name, max_tokens=30)
                assert response.is_success, response.text
                assert server.states().count("ready") <= 1
                texts.add(response.json()["choices"][0]["message"]["content"])
            return len(texts)

        with ThreadPoolExecutor(4) as threads:
            assert list(threads.map(keep_asking, ["red", "blue"] * 2)) == [1] * 4
        if sleep_settings:
            assert set(re.findall(r"\[worker-(\d+)\]", server.log)) == {"0", "1"}
        processes = server.descendants()
        assert server.stop() == 0
        assert not any(process.is_running() for process in processes)


def test_a_worker_that_never_starts_blocks_nothing(model, tmp_path):
    config = write_pools(tmp_path, red={"startup-s": 3600})
    with Server(model, "--config", config, *QUICK, env={"CUDA_VISIBLE_DEVICES": "0,1"}) as server:
        with server.ready().unread_request("/v1/completions", model="red", prompt="Hello"):
            server.wait_for_log("Scaling red from 0 to 1")
            assert server.chat(model="blue", max_tokens=2).is_success
            server.wait_for_log("Scaling blue from 1 to 0")
        server.wait_for_log("Scaling red from 1 to 0")
        wait_until(lambda: not server.workers())


def test_a_model_that_fails_to_load_fails_its_requests_and_frees_the_gpu(model, tmp_path):
    config = write_pools(tmp_path, red={"startup-s": 3600})
    with Server(model, "--config", config, env=ONE_GPU) as server, ThreadPoolExecutor() as threads:
        response = threads.submit(server.ready().chat, model="red")
        server.wait_for_log("[worker-0] loading")
        for process in server.descendants():
            if "dyn_cli.worker" in process.cmdline() and process.environ()["CUDA_VISIBLE_DEVICES"]:
                process.kill()
        assert response.result().status_code == 503
        assert "red failed to load" in response.result().text
        assert server.chat(model="blue", max_tokens=2).is_success


def test_a_minimum_of_one_pins_a_model_so_the_minimums_must_fit(model, tmp_path):
    config = write_pools(tmp_path, red={"dyn-workers": "1..2"})
    result = run_dyn("serve", model, "--config", config, "--port", 0, env=ONE_GPU)
    assert result.returncode == 2
    assert "The pool blue could never load" in result.stderr


def test_a_model_that_comes_back_finds_its_prefixes_on_disk(start_sim, tmp_path):
    tiers = ("--dyn-kv-host-size", "64MiB", *disk_flags(tmp_path))
    with start_sim("--dyn-workers", "0..2", *tiers) as server:
        prompt = make_prompt(0, 641)
        tokens, _ = complete_greedily(server.ready(), prompt)
        (worker,) = server.workers()
        assert server.command("unload").returncode == 0
        assert not psutil.pid_exists(worker["pid"])
        assert complete_greedily(server, prompt) == (tokens, 640)


def test_a_recorded_trace_has_no_text_and_replays_with_the_measured_rates(start_sim, tmp_path):
    trace = tmp_path / "trace.jsonl"
    with start_sim("--dyn-record-trace", trace, "--max-num-seqs", 7) as server:
        shared = make_prompt(0, 1024)
        for seed in (1, 2):
            complete_greedily(server.ready(), shared + make_prompt(seed, 600), max_tokens=9)
        assert server.stop() == 0
    first, second = map(json.loads, trace.read_text().splitlines())
    assert first.keys() == {"timestamp", "input_length", "output_length", "hash_ids"}
    assert (first["input_length"], first["output_length"]) == (1624, 9)
    same = [a == b for a, b in zip(first["hash_ids"], second["hash_ids"], strict=True)]
    assert same == [True, True, False]
    assert json.loads((tmp_path / "trace.jsonl.rates.json").read_text())["max_num_seqs"] == 7
    result = run_dyn("replay", trace, "--policy", "kv", "--json")
    assert "Using the rates in" in result.stderr
    assert json.loads(result.stdout)["results"][0]["hit_rate"] == 1024 / 3248


def test_each_sleeping_worker_wakes_on_its_own_gpu_until_it_is_unloaded(model, tmp_path):
    config = write_pools(tmp_path, {"wake-s": 0.1}, {"wake-s": 0.1})
    with Server(model, "--config", config, *QUICK, env={"CUDA_VISIBLE_DEVICES": "0,1"}) as server:

        def wake(name):
            wait_until(lambda: not server.workers())
            with server.stream(model=name, ignore_eos=True, after=2):
                (worker,) = server.workers()
            return worker["pid"], worker["restarts"]

        server.ready()
        first = {name: wake(name) for name in ("red", "blue")}
        assert {name: wake(name) for name in ("blue", "red")} == first
        gpus = [psutil.Process(pid).environ()["CUDA_VISIBLE_DEVICES"] for pid, _ in first.values()]
        assert gpus == ["0", "1"]
        wait_until(lambda: not server.workers())
        assert server.command("unload", "--model", "red").returncode == 0
        assert [psutil.pid_exists(pid) for pid, _ in first.values()] == [False, True]


def test_a_worker_that_dies_while_it_wakes_is_started_again_for_the_waiting_request(start_sim):
    flags = ("--dyn-workers", "0..1", "--wake-s", 3600)
    with start_sim(*QUICK, *flags) as server, ThreadPoolExecutor() as threads:
        with server.ready().stream(ignore_eos=True, after=2):
            (sleeper,) = server.workers()
        server.wait_for_log("[worker-0] asleep")
        response = threads.submit(server.chat, max_tokens=2)
        server.wait_for_log("[worker-0] waking")
        psutil.Process(sleeper["pid"]).kill()
        assert response.result().is_success, response.result().text
        assert "did not wake" in server.log


def test_a_request_loads_a_model_whose_task_comes_from_a_flag(start_sim):
    with start_sim("--runner", "pooling", "--dyn-workers", "0..1") as server:
        response = server.ready().http.post("/v1/embeddings", json={"input": "Rain."})
        assert len(response.raise_for_status().json()["data"]) == 1
