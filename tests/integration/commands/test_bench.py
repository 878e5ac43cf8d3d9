import json

import pytest

from tests.support.chats import TOOL_TEMPLATE
from tests.support.cli import invoke_dyn

pytestmark = pytest.mark.slow


def bench(sim, flags, *more):
    result = invoke_dyn("bench", f"{sim.url}/v1", "--json", *flags.split(), *more)
    return result.returncode, json.loads(result.stdout)


def test_token_counts_match_the_servers(sim):
    before = sim.total("output_tokens")
    flags = "-n 10 -c 3 --prompt-tokens 50 --max-tokens 7 --warmup 0 --completions"
    status, result = bench(sim, flags)
    assert (status, result["requests"], result["failed"]) == (0, 10, 0)
    assert result["output_tokens"] == sim.total("output_tokens") - before == 70
    assert result["prompt_tokens"] == pytest.approx(500, abs=10)


def test_the_table_and_the_chart_are_written(sim, tmp_path):
    text = tmp_path / "words.txt"
    text.write_text("the quick brown fox")
    flags = ("-n", 2, "--max-tokens", 3, "--text", text, "--chart", tmp_path / "c.svg")
    result = invoke_dyn("bench", sim.url, *flags)
    assert result.returncode == 0
    assert "0 failed" in result.stdout
    assert "Time to first token" in result.stdout
    assert "Time to first token" in (tmp_path / "c.svg").read_text()


@pytest.mark.parametrize(
    ("flags", "workload", "hit_rate"),
    [
        ("--rate 500", "synthetic", 0),
        ("--prefix-tokens 300 -c 1", "shared-prefix", 0.75 * 11 / 12),
        ("--turns 4 --turn-tokens 100 -c 1", "multi-turn", 0.6),
    ],
)
def test_each_workload_has_its_expected_cache_hit_rate(sim, flags, workload, hit_rate):
    pinned = '{"dyn": {"worker": "worker-0", "dp_rank": 0}}'
    common = "-n 12 --prompt-tokens 100 --max-tokens 1 --completions"
    _, result = bench(sim, f"{flags} {common}", "--extra", pinned)
    assert result["workload"] == workload
    assert result["cache_hit_rate"] == pytest.approx(hit_rate, abs=0.07)


def test_a_failed_request_fails_the_run_unless_a_threshold_allows_it(sim, tmp_path):
    rows = [([0, 1], 128), ([0, 2], 100), (list(range(20)), 1280)]
    lines = [
        {"timestamp": 0, "input_length": n, "output_length": 2, "hash_ids": ids} for ids, n in rows
    ]
    trace = tmp_path / "t.jsonl"
    trace.write_text("\n".join(map(json.dumps, lines)))
    flags = f"--trace {trace} --trace-block-size 64"
    status, result = bench(sim, flags)
    assert (status, result["failed"], result["output_tokens"]) == (1, 1, 4)
    assert "HTTP 400: The prompt has" in min(result["errors"])
    assert bench(sim, flags, "--require", "failed<=1")[0] == 0


def test_thresholds_set_the_exit_status(sim):
    status, result = bench(sim, "-n 2 --require total_ms.p99<0 --require requests>=2")
    assert (status, [text.split()[0] for text in result["unmet"]]) == (1, ["total_ms.p99"])
    status, result = bench(sim, "-n 2 --max-tokens 1 --require inter_token_ms.p99<1")
    assert (status, "unknown" in result["unmet"][0]) == (1, True)


def test_each_turn_of_an_agent_extends_the_cached_history(start_sim):
    with start_sim("--chat-template", TOOL_TEMPLATE, "--step-ms", 0) as server:
        lengths = "--prefix-tokens 100 --prompt-tokens 300 --turn-tokens 50 --max-tokens 2"
        status, first = bench(server.ready(), f"--workload agent {lengths} -n 1")
        assert (status, first["cache_hit_rate"]) == (0, 0)
        status, later = bench(server, f"--workload agent {lengths} -n 10 --turns 10")
        assert (status, later["workload"]) == (0, "agent")
        assert later["prompt_tokens"] > 10 * first["prompt_tokens"] + 45 * 50
        assert later["cache_hit_rate"] > 0.9
