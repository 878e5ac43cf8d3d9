import json

import pytest

from dyn_cli.commands.bench.answer import Answer
from dyn_cli.commands.bench.results import Tally
from tests.support.server import free_port, run_dyn

pytestmark = pytest.mark.slow


def bench(sim, flags, *more):
    result = run_dyn("bench", f"{sim.url}/v1", "--json", *flags.split(), *more)
    return result.returncode, json.loads(result.stdout)


def test_counts_are_the_servers_own_and_a_chart_is_drawn(sim, tmp_path):
    before = sim.total("output_tokens")
    flags = "-n 10 -c 3 --prompt-tokens 50 --max-tokens 7 --warmup 0 --completions"
    status, result = bench(sim, flags, "--chart", tmp_path / "c.svg")
    assert (status, result["requests"], result["failed"]) == (0, 10, 0)
    assert result["output_tokens"] == sim.total("output_tokens") - before == 70
    assert result["prompt_tokens"] == pytest.approx(500, abs=10)
    assert "First token" in (tmp_path / "c.svg").read_text()


@pytest.mark.parametrize(
    ("flags", "workload", "hit_rate"),
    [
        ("--rate 500", "synthetic", 0),
        ("--prefix-tokens 300 -c 1", "shared-prefix", 0.75 * 11 / 12),
        ("--turns 4 --turn-tokens 100 -c 1", "multi-turn", 0.6),
    ],
)
def test_each_workload_shares_what_it_should(sim, flags, workload, hit_rate):
    pinned = '{"dyn": {"worker": "worker-0", "dp_rank": 0}}'
    common = "-n 12 --prompt-tokens 100 --max-tokens 1 --completions"
    _, result = bench(sim, f"{flags} {common}", "--extra", pinned)
    assert result["workload"] == workload
    assert result["cache_hit_rate"] == pytest.approx(hit_rate, abs=0.07)


def test_a_trace_with_a_request_that_fails(sim, tmp_path):
    rows = [([0, 1], 128), ([0, 2], 100), (list(range(20)), 1280)]
    lines = [
        {"timestamp": 0, "input_length": n, "output_length": 2, "hash_ids": ids} for ids, n in rows
    ]
    (trace := tmp_path / "t.jsonl").write_text("\n".join(map(json.dumps, lines)))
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


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        ("-c 1 --rate 1", 2, "Keep one"),
        ("--workload synthetic --turns 2", 2, "--turns has no meaning"),
        ("-n 0", 2, "must be from 1"),
        ("--require ttft<1", 2, "first_token_ms"),
        ("", 1, "No server answers"),
    ],
)
def test_mistakes(flags, status, message):
    result = run_dyn("bench", f"127.0.0.1:{free_port()}", *flags.split())
    assert (result.returncode, message in result.stderr, result.stdout) == (status, True, "")


def test_times_are_from_the_sending_and_between_events_with_output(monkeypatch):
    answer, tally, times = Answer(sent_at=1), Tally(), iter([1.25, 1.5, 2.0, 3.0, 1e9])
    monkeypatch.setattr("time.perf_counter", lambda: next(times))
    deltas = [{"role": "assistant"}, {"content": "a"}, {"reasoning": "b"}, {"content": "c"}]
    choices = [*({"delta": delta} for delta in deltas), {"finish_reason": "stop"}]
    for byte in "".join(f"data: {json.dumps({'choices': [c]})}\r\n\r\n" for c in choices).encode():
        answer.feed(bytes([byte]))
    answer.end()
    tally.record(answer)
    result = tally.result()
    monkeypatch.undo()
    assert (result.first_token_ms.p50, result.total_ms.p50) == (250, 2000)
    assert (result.inter_token_ms.mean, result.inter_token_ms.max, answer.text) == (375, 500, "ac")
