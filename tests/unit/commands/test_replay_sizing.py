"""`dyn replay` with a range of workers, and its search for the cheapest size."""

import json

import pytest

from tests.support.cli import invoke_dyn
from tests.support.server import run_dyn

RATES = ("--prefill-tokens-per-s", 1000, "--step-ms", 0, "--trace-block-size", 1000)


def write_trace(directory, *phases):
    """Write unique prompts that each take one second to prefill, at (seconds, per second) rates."""
    times, start = [], 0
    for seconds, rate in phases:
        times += [start + n / rate for n in range(round(seconds * rate))]
        start += seconds
    lines = (
        {"timestamp": 1000 * time, "input_length": 1000, "output_length": 1, "hash_ids": [n]}
        for n, time in enumerate(times)
    )
    (path := directory / "trace.jsonl").write_text("\n".join(map(json.dumps, lines)))
    return path


def replay(path, *flags):
    result = run_dyn("replay", path, "--json", *flags)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_a_steady_load_settles_on_the_size_that_its_measured_rate_needs(tmp_path):
    flags = (*RATES, "--workers", "1..16", "--startup-s", 10)
    short, long = (
        replay(write_trace(tmp_path, (seconds, 2.5)), *flags)["results"][0]
        for seconds in (600, 1200)
    )
    assert short["scaling_changes"] == long["scaling_changes"]
    assert long["mean_workers"] == pytest.approx(4, abs=0.2)  # 2.5 / 0.7, rounded up
    assert long["served"] == 3000


def test_the_search_finds_the_cheapest_size_and_range(tmp_path):
    trace, chart = write_trace(tmp_path, (900, 0.2), (300, 2.5), (900, 0.2)), tmp_path / "c.svg"
    flags = (*RATES, "--startup-s", 5, "--ttft-target-s", 3, "--target-share", 0.85)
    report = replay(trace, *flags, "--chart", chart)
    assert report["cheapest_fixed"]["workers"] == "3"
    assert report["cheapest_range"]["workers"] == "1..6"
    assert report["cheapest_range"]["mean_workers"] < 2
    assert "Autoscaling range" in chart.read_text()
    assert "within 3 s is --dyn-workers 3." in invoke_dyn("replay", trace, *flags).stdout


def test_the_search_says_when_no_size_can_meet_the_target(tmp_path):
    result = invoke_dyn("replay", write_trace(tmp_path, (20, 3)), *RATES, "--ttft-target-s", 0.5)
    assert "No number of workers gives 95% of first tokens within 0.5 s" in result.stdout


def test_an_option_overrides_the_recorded_rate(tmp_path):
    trace = write_trace(tmp_path, (1, 1))
    rates = {"prefill_tokens_per_s": 500, "step_ms": 7}
    (tmp_path / "trace.jsonl.rates.json").write_text(json.dumps(rates), encoding="utf-16")
    report = replay(trace, "--policy", "kv", "--trace-block-size", 1000, "--step-ms", 1)
    assert report["results"][0]["first_token_ms"]["p50"] == 2001


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--workers", "0..4"), "Use --workers 1..4"),
        (("--workers", "4..1"), "such as 1..8"),
        (("--workers", "1..4", "--policy", "dynamo"), "only with a fixed number"),
        (("--ttft-target-s", 1, "--policy", "kv,random"), "takes one --policy"),
        (("--ttft-target-s", 0), "must be above 0"),
        (("--target-share", 95), "from 0.05 to 1"),
    ],
)
def test_bad_options_are_rejected(tmp_path, flags, message):
    result = invoke_dyn("replay", write_trace(tmp_path, (1, 1)), *flags)
    assert result.returncode == 2
    assert message in result.stderr
