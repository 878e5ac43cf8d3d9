"""KV cache offloading in a running server. `sim` fails a request that loads the wrong bytes."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest

from tests.support.server import run_dyn, wait_until
from tests.support.tiers import (
    complete_greedily,
    disk_flags,
    explain_overlap,
    make_prompt,
    sum_tier_stat,
    wait_for_tier_stat,
)

pytestmark = pytest.mark.slow

SMALL_ENGINE = ("--step-ms", 0, "--num-blocks", 12)  # its cache holds one prompt
DISK_BLOCKS = 45
_seeds = count()


def make_new_prompts(number):
    """Return prompts that no test has sent yet, each of ten full blocks and one more token."""
    return [make_prompt(next(_seeds), 161) for _ in range(number)]


def compute_and_save(server, prompts, tier, **fields):
    """Send uncached prompts one by one, waiting until each is in `tier`. Return the prompts."""
    for prompt in prompts:
        saved_before = sum_tier_stat(server, tier, "saved_blocks")
        assert complete_greedily(server, prompt, **fields)[1] == 0
        wait_for_tier_stat(server, tier, "saved_blocks", saved_before + 10)
    return prompts


def read_disk_metric(server, name):
    sample = re.escape(f'{name}{{dp_rank="0",tier="disk",worker="worker-0"}} ') + r"(\S+)"
    return float(re.search(sample, server.http.get("/metrics").text)[1])


def run_dyn_cache(directory, *flags):
    result = run_dyn("cache", directory, "--json", *flags)
    return result.returncode, json.loads(result.stdout)


@pytest.fixture(scope="module")
def disk_dir(tmp_path_factory):
    return tmp_path_factory.mktemp("kv")


@pytest.fixture(scope="module")
def server(start_sim, disk_dir):
    """One worker that holds one prompt on its device, two in host memory and four on disk."""
    sizes = ("--dyn-kv-host-blocks", 20, "--dyn-kv-disk-blocks", DISK_BLOCKS)
    with start_sim(*SMALL_ENGINE, *disk_flags(disk_dir), *sizes) as server:
        yield server.ready()


def test_evicted_prefixes_are_loaded_from_host_memory_and_from_disk(server):
    host_loads = sum_tier_stat(server, "host", "loaded_blocks")
    on_disk, in_host, _ = compute_and_save(server, make_new_prompts(3), "disk")
    assert explain_overlap(server, on_disk) == {"device": 0, "open": 0, "host": 0, "disk": 160}
    assert explain_overlap(server, in_host) == {"device": 16, "open": 0, "host": 144, "disk": 0}
    assert complete_greedily(server, in_host)[1] == complete_greedily(server, on_disk)[1] == 160
    wait_for_tier_stat(server, "host", "loaded_blocks", host_loads + 19)


def test_metrics_count_what_the_disk_saves_and_loads(server):
    names = ("dyn_tier_saved_blocks_total", "dyn_tier_loaded_bytes_total")
    saved_blocks, loaded_bytes = (read_disk_metric(server, name) for name in names)
    host_loads = sum_tier_stat(server, "host", "loaded_blocks")
    on_disk, *_ = compute_and_save(server, make_new_prompts(3), "disk")
    complete_greedily(server, on_disk)
    wait_for_tier_stat(server, "host", "loaded_blocks", host_loads + 10)
    after = [read_disk_metric(server, name) for name in names]
    assert after == [saved_blocks + 30, loaded_bytes + 10 * 1024]


def test_a_request_with_another_cache_salt_loads_nothing(server):
    prompts = compute_and_save(server, make_new_prompts(1), "disk")
    compute_and_save(server, prompts, "disk", cache_salt="other")


def test_a_request_for_prompt_logprobs_loads_nothing(server):
    in_host, _ = compute_and_save(server, make_new_prompts(2), "disk")
    assert complete_greedily(server, in_host, prompt_logprobs=0)[1] == 0


def test_a_failing_disk_is_reported_and_fails_no_request(server, disk_dir):
    errors = sum_tier_stat(server, "disk", "errors")
    obstacle = disk_dir / "dyn-kv-v1/draft"
    obstacle.mkdir()
    try:
        evicted, *_ = compute_and_save(server, make_new_prompts(3), "host")
        assert explain_overlap(server, evicted)["disk"] == 0
        assert complete_greedily(server, evicted)[1] == 0
        wait_for_tier_stat(server, "disk", "errors", errors + 4)  # the first block of each request
        server.wait_for_log(f"The disk cache in {disk_dir} failed")
    finally:
        obstacle.rmdir()
    compute_and_save(server, make_new_prompts(1), "disk")


def test_dyn_cache_verifies_and_clears_the_directory_of_a_running_server(server, disk_dir):
    compute_and_save(server, make_new_prompts(5), "disk")
    status, report = run_dyn_cache(disk_dir, "--verify")
    assert (status, report["blocks"]) == (0, DISK_BLOCKS)
    assert report["spaces"][0]["about"]["engine"] == "sim"
    assert f"{DISK_BLOCKS} blocks" in run_dyn("cache", disk_dir).stdout

    next(disk_dir.rglob("*.kv")).write_bytes(b"torn")
    status, report = run_dyn_cache(disk_dir, "--verify")
    assert (status, report["damaged_blocks"], report["blocks"]) == (1, 1, DISK_BLOCKS - 1)

    assert run_dyn_cache(disk_dir, "--clear")[1]["cleared_blocks"] == DISK_BLOCKS - 1
    wait_until(lambda: server.total("disk_blocks") == 0)
    compute_and_save(server, make_new_prompts(1), "disk")


def test_dyn_cache_rejects_a_directory_without_a_cache(tmp_path):
    assert "holds no KV cache" in run_dyn("cache", tmp_path).stderr


def test_the_disk_cache_survives_a_killed_server(start_sim, tmp_path):
    flags = (*SMALL_ENGINE, "--dyn-kv-host-blocks", 20, *disk_flags(tmp_path))
    with start_sim(*flags) as killed:  # leaving the block sends SIGKILL
        (prompt,) = compute_and_save(killed.ready(), make_new_prompts(1), "disk")
    with start_sim(*flags) as restarted:
        assert explain_overlap(restarted.ready(), prompt)["disk"] == 160
        assert complete_greedily(restarted, prompt)[1] == 160
        assert restarted.stop() == 0


def test_one_worker_loads_from_disk_what_another_saved(start_sim, tmp_path):
    flags = (*SMALL_ENGINE, "--dyn-workers", 2, "-dp", 2, "--dyn-kv-host-size", "400KiB")
    with start_sim(*flags, *disk_flags(tmp_path)) as server:
        (prompt,) = make_new_prompts(1)
        compute_and_save(server.ready(), [prompt], "disk", dyn={"worker": "worker-0"})
        wait_until(lambda: sum_tier_stat(server, "host", "capacity_blocks") == 400)  # of 1 KiB each
        wait_until(lambda: server.total("disk_blocks") == 4 * 10)
        assert complete_greedily(server, prompt, dyn={"worker": "worker-1", "dp_rank": 1})[1] == 160


def test_the_router_picks_the_worker_whose_host_memory_has_the_prefix(start_sim):
    with start_sim(*SMALL_ENGINE, "--dyn-workers", 2, "--dyn-kv-host-size", "1MiB") as server:
        prompts_by_worker = {worker: make_new_prompts(3) for worker in ("worker-0", "worker-1")}
        for worker, prompts in prompts_by_worker.items():
            compute_and_save(server.ready(), prompts, "host", dyn={"worker": worker})
        for worker, prompts in prompts_by_worker.items():
            for prompt in prompts[:2]:  # the third is still on the device
                response = server.complete(prompt, max_tokens=1)
                assert response.headers["x-dyn-worker"] == worker
                assert response.json()["usage"]["prompt_tokens_details"]["cached_tokens"] == 160


def test_concurrent_requests_through_a_tiny_host_tier_keep_their_output(start_sim, tmp_path):
    """The long outputs also make the engine preempt requests, since its cache is small."""
    flags = ("--step-ms", 0, "--num-blocks", 36, "--max-num-batched-tokens", 50)
    prompts = make_new_prompts(20)

    def generate(prompt):
        return complete_greedily(server, prompt, max_tokens=60)[0]

    with (
        start_sim(*flags, "--dyn-kv-host-blocks", 14, *disk_flags(tmp_path)) as server,
        ThreadPoolExecutor(len(prompts)) as threads,
    ):
        server.ready()
        first, second, third = (list(threads.map(generate, prompts)) for _ in range(3))
        assert first == second == third
        wait_for_tier_stat(server, "disk", "loaded_blocks", 10)
        assert sum_tier_stat(server, "disk", "errors") == 0


def test_an_unwritable_disk_directory_fails_the_launch(start_sim, tmp_path):
    (tmp_path / "dyn-kv-v1/draft").mkdir(parents=True)
    with start_sim("--dyn-kv-host-blocks", 10, *disk_flags(tmp_path)) as server:
        assert server.exit_status() == 2
        assert f"--dyn-kv-disk-dir: cannot write to {tmp_path}" in server.log


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--dyn-kv-host-size", "900TiB"), "memory that is available"),
        (("--dyn-kv-host-size", "100B"), "one block takes 1 KiB"),
        (("--dyn-kv-host-size", "1G", "--no-enable-prefix-caching"), "turns reuse off"),
        (
            ("--dyn-kv-host-size", "1G", "--backend", "hello"),
            "does not support KV cache offloading",
        ),
    ],
    ids=["more than the machine has", "less than a block", "no prefix cache", "plug-in backend"],
)
def test_a_host_tier_that_cannot_work_fails_the_launch(start_sim, flags, message):
    with start_sim(*flags) as server:
        assert server.exit_status() == 2
        assert message in server.log
