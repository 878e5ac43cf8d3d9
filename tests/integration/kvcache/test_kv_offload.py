"""The tiers under a whole tree. The sim backend fails a request that is given wrong bytes."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.server import run_dyn, wait_until
from tests.support.tiers import ask, counted, disk_flags, overlap, prompt_of, wait_for_count

pytestmark = pytest.mark.slow

SMALL = ("--step-ms", 0, "--num-blocks", 12)
PROMPTS = [prompt_of(n, 161) for n in range(20)]  # each of ten full blocks


def fill(server, prompts, tier, **fields):
    for prompt in prompts:
        before = counted(server, tier, "saved_blocks")
        assert ask(server, prompt, **fields)[1] == 0
        wait_for_count(server, tier, "saved_blocks", before + 10)


def cache(folder, *flags):
    result = run_dyn("cache", folder, "--json", *flags)
    return result.returncode, json.loads(result.stdout)


def test_host_then_disk_then_a_restart(start_sim, tmp_path):
    flags = (*SMALL, "--dyn-kv-host-blocks", 20, *disk_flags(tmp_path))
    with start_sim(*flags) as server:
        fill(server.ready(), PROMPTS[:3], "disk")
        assert overlap(server, PROMPTS[0]) == {"device": 0, "open": 0, "host": 0, "disk": 160}
        assert overlap(server, PROMPTS[1]) == {"device": 16, "open": 0, "host": 144, "disk": 0}
        assert ask(server, PROMPTS[1])[1] == ask(server, PROMPTS[0])[1] == 160
        wait_for_count(server, "host", "loaded_blocks", 19)
        metrics, labels = (
            server.http.get("/metrics").text,
            'dp_rank="0",tier="disk",worker="worker-0"',
        )
        assert f"dyn_tier_loaded_bytes_total{{{labels}}} 10240.0" in metrics
        assert f"dyn_tier_saved_blocks_total{{{labels}}} 30.0" in metrics
        assert ask(server, PROMPTS[0], cache_salt="other")[1] == 0
        assert ask(server, PROMPTS[2], prompt_logprobs=0)[1] == 0
    # It was killed, with no chance to tidy up.
    with start_sim(*flags) as server:
        assert overlap(server.ready(), PROMPTS[2])["disk"] == 160
        assert ask(server, PROMPTS[2])[1] == 160
        assert server.stop() == 0
    with start_sim(*flags, "--block-size", 32) as server:
        assert ask(server.ready(), PROMPTS[2])[1] == 0


def test_one_worker_loads_what_another_saved(start_sim, tmp_path):
    flags = (*SMALL, "--dyn-workers", 2, "-dp", 2, "--dyn-kv-host-size", "400KiB")
    with start_sim(*flags, *disk_flags(tmp_path)) as server:
        fill(server.ready(), PROMPTS[:1], "disk", dyn={"worker": "worker-0"})
        wait_until(lambda: counted(server, "host", "capacity_blocks") == 400)  # of 1 KiB
        wait_until(lambda: server.total("disk_blocks") == 4 * 10)
        assert ask(server, PROMPTS[0], dyn={"worker": "worker-1", "dp_rank": 1})[1] == 160


def test_the_router_prefers_the_host_tier_that_has_the_prefix(start_sim):
    with start_sim(*SMALL, "--dyn-workers", 2, "--dyn-kv-host-size", "1MiB") as server:
        for n in range(2):
            fill(server.ready(), PROMPTS[3 * n : 3 * n + 3], "host", dyn={"worker": f"worker-{n}"})
        for n in (0, 1, 3, 4):
            response = server.complete(PROMPTS[n], max_tokens=1)
            assert response.headers["x-dyn-worker"] == f"worker-{n // 3}"
            assert response.json()["usage"]["prompt_tokens_details"]["cached_tokens"] == 160


def test_many_conversations_at_once_through_a_tiny_host_tier(start_sim, tmp_path):
    """Long answers in a small cache also bring preemptions."""
    flags = ("--step-ms", 0, "--num-blocks", 36, "--max-num-batched-tokens", 50)
    with (
        start_sim(*flags, "--dyn-kv-host-blocks", 14, *disk_flags(tmp_path)) as server,
        ThreadPoolExecutor(len(PROMPTS)) as threads,
    ):
        server.ready()
        rounds = [list(threads.map(lambda p: ask(server, p, 60), PROMPTS)) for _ in range(3)]
        assert len({repr([tokens for tokens, _ in answers]) for answers in rounds}) == 1
        wait_for_count(server, "disk", "loaded_blocks", 10)
        assert counted(server, "disk", "errors") == 0


def test_a_failing_disk_costs_no_answer_and_is_counted(start_sim, tmp_path):
    flags = (*SMALL, "--dyn-kv-host-blocks", 10, *disk_flags(tmp_path))
    with start_sim(*flags) as server:
        server.ready()
        (obstacle := tmp_path / "dyn-kv-v1/draft").mkdir()
        fill(server, PROMPTS[:2], "host")
        wait_for_count(server, "disk", "errors", 2)
        assert "The disk cache in" in server.log
        assert (server.total("disk_blocks"), ask(server, PROMPTS[0])[1]) == (0, 16)
        with start_sim(*flags) as second:
            assert second.exit_status() == 2
            assert f"--dyn-kv-disk-dir: cannot write to {tmp_path}" in second.log
        obstacle.rmdir()
        fill(server, PROMPTS[2:3], "disk")


def test_dyn_cache_beside_a_running_server(start_sim, tmp_path):
    assert "holds no KV cache" in run_dyn("cache", tmp_path).stderr
    with start_sim(*SMALL, *disk_flags(tmp_path), "--dyn-kv-disk-blocks", 15) as server:
        fill(server.ready(), PROMPTS[:2], "disk")
        status, report = cache(tmp_path, "--verify")
        assert (status, report["blocks"], report["spaces"][0]["about"]["engine"]) == (0, 15, "sim")
        assert "15 blocks" in run_dyn("cache", tmp_path).stdout

        next(tmp_path.rglob("*.kv")).write_bytes(b"torn")
        status, report = cache(tmp_path, "--verify")
        assert (status, report["damaged_blocks"], report["blocks"]) == (1, 1, 14)
        assert cache(tmp_path, "--clear")[1]["cleared_blocks"] == 14
        wait_until(lambda: server.total("disk_blocks") == 0)
        fill(server, PROMPTS[2:3], "disk")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("--dyn-kv-host-size", "900TiB"), "memory that is available"),
        (("--dyn-kv-host-blocks", 2**31), "--dyn-kv-host-blocks needs 2 TiB"),
        (("--dyn-kv-host-size", "100B"), "one block takes 1 KiB"),
        (("--dyn-kv-host-size", "1G", "--no-enable-prefix-caching"), "turns reuse off"),
        (("--dyn-kv-host-size", "1G", "--backend", "hello"), "has no KV tiers"),
    ],
)
def test_what_cannot_work_is_refused(start_sim, flags, words):
    with start_sim(*flags) as server:
        assert server.exit_status() == 2
        assert words in server.log
