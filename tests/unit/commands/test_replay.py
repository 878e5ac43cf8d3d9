import json
from xml.etree import ElementTree

import pytest

from dyn_cli.commands.replay.trace import read_trace
from dyn_cli.core.errors import ConfigError
from tests.support.cli import invoke_dyn
from tests.support.data import data_file
from tests.support.server import run_dyn


def line(ms, tokens, ids, out=3):
    return json.dumps(
        {"timestamp": ms, "input_length": tokens, "output_length": out, "hash_ids": ids}
    )


@pytest.fixture
def trace(tmp_path):
    def write(*lines, end="\n", encoding="utf-8"):
        path = tmp_path / "t.jsonl"
        path.write_bytes(end.join(lines).encode(encoding))
        return path

    return write


def replay(path, *flags):
    result = run_dyn("replay", path, "--json", *flags)
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    return report, {found["policy"]: found for found in report["results"]}


def test_a_small_trace_gives_the_figures_worked_out_by_hand(trace):
    """A step takes 10 ms, and 1 ms for each token of prefill."""
    path = trace(line(0, 200, [7, 8]), line(9000, 300, [7, 8, 9]), line(9500, 5000, [*range(50)]))
    sizes = ("--workers", 2, "--trace-block-size", 100, "--cache-tokens", 1000)
    report, results = replay(path, *sizes, "--prefill-tokens-per-s", 1000)
    assert list(results) == ["kv", "round-robin", "least-loaded", "dynamo", "dynamo-tuned"]
    assert report["hit_rate_ceiling"] == 0.4
    kv, round_robin = results["kv"], results["round-robin"]
    assert (kv["hit_rate"], kv["busiest_share"], kv["served"], kv["rejected"]) == (0.4, 2, 2, 1)
    assert kv["first_token_ms"] == {"mean": 160, "p50": 110, "p90": 210, "p99": 210, "max": 210}
    assert (
        round_robin["hit_rate"],
        round_robin["first_token_ms"]["p99"],
        round_robin["busiest_share"],
    ) == (
        0,
        310,
        1,
    )
    assert kv["inter_token_ms"]["p99"] == 10


@pytest.mark.parametrize(
    ("flags", "hit_rate", "second_ms"),
    [((), 0.45, 10 + 90 + 90 + 100), (("--no-kv-sharing",), 0, 1010)],
)
def test_a_pull_takes_its_time_and_counts_as_a_hit(trace, flags, hit_rate, second_ms):
    """A pull and a load each take 0.1 ms for each token, and a prefill 1 ms."""
    path = trace(line(0, 1000, [*range(10)]), line(9000, 1000, [*range(10)]))
    sizes = ("--workers", 2, "--trace-block-size", 100, "--host-tokens", 2000, *flags)
    rates = ("--prefill-tokens-per-s", 1000, "--pull-tokens-per-s", 10_000)
    result = replay(path, *sizes, *rates, "--policy", "round-robin")[1]["round-robin"]
    assert result["hit_rate"] == hit_rate
    assert result["first_token_ms"]["mean"] == pytest.approx((1010 + second_ms) / 2)


def test_a_split_spares_a_running_stream_the_prefill(trace):
    path = trace(line(0, 100, [99], out=300), line(500, 1000, [*range(10)]))
    flags = ("--workers", 1, "--trace-block-size", 100, "--prefill-tokens-per-s", 1000)
    unsplit = replay(path, *flags, "--policy", "kv")[1]["kv"]
    report, results = replay(path, *flags, "--prefill-workers", 1)
    # The decode worker computes the last block of the prompt again.
    assert (unsplit["inter_token_ms"]["max"], results["kv"]["inter_token_ms"]["max"]) == (1010, 110)
    assert (report["ranks"], results["kv"]["served"], results["kv"]["hit_rate"]) == (2, 2, 0)


def test_the_ceiling_counts_only_as_much_of_a_block_as_was_sent(trace):
    parsed = read_trace(trace(line(0, 600, [1, 2]), line(1, 1400, [1, 2, 3])), 512)
    assert (
        parsed.compute_hit_rate_ceiling(512, 9999),
        parsed.compute_hit_rate_ceiling(8, 9999),
    ) == (512 / 2000, 600 / 2000)


def test_the_table_and_the_chart_are_written(trace, tmp_path):
    flags = ("--policy", "kv,random", "--chart", tmp_path / "c.svg", "--data-parallel-size", 2)
    result = run_dyn("replay", trace(line(0, 600, [0, 1])), *flags)
    assert "1 requests on 16 ranks" in result.stdout
    assert [row.split()[0] for row in result.stdout.splitlines()[4:]] == ["policy", "kv", "random"]
    assert ElementTree.parse(tmp_path / "c.svg").getroot().tag.endswith("svg")


@pytest.mark.slow
def test_on_real_traffic_kv_routing_has_the_best_hit_rate():
    path = data_file("mooncake/conversation_trace.jsonl")
    _, results = replay(path, "--limit", 800, "--speed", 4)
    kv = results.pop("kv")
    assert all(kv["hit_rate"] > other["hit_rate"] for other in results.values())
    assert kv["first_token_ms"]["mean"] < 1.05 * min(
        r["first_token_ms"]["mean"] for r in results.values()
    )


def test_the_ceiling_of_mooncakes_conversation_trace_is_37_percent():
    parsed = read_trace(data_file("mooncake/conversation_trace.jsonl"), 512)
    assert parsed.compute_hit_rate_ceiling(512, 2**20) == pytest.approx(0.37, abs=0.01)


@pytest.mark.parametrize(("end", "encoding"), [("\r\n", "utf-8-sig"), ("\n\n", "utf-16")])
def test_a_trace_may_be_unsorted_and_in_any_usual_encoding(trace, end, encoding):
    lines = line(5.5, 600, [2**63, 1]), line("0", 600, [2**63])
    parsed = read_trace(trace(*lines, end=end, encoding=encoding), 512)
    assert [(a.timestamp, a.hash_ids) for a in parsed.requests] == [(0, [1, 2]), (5.5, [1, 3])]


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ("{", "t.jsonl:3: Input data was truncated"),
        ('{"timestamp": 1}', "t.jsonl:3: Object missing required field input_length"),
        (line(-1, 1, [0]), r"t.jsonl:3: .*\$.timestamp"),
        (line(0, 600, [*range(10)]), "t.jsonl:3: 600 tokens are 2 blocks of 512, but there are 10"),
    ],
)
def test_the_error_names_an_invalid_line(trace, bad, message):
    with pytest.raises(ConfigError, match=message):
        read_trace(trace(line(0, 1, [0]), "", bad), 512)


@pytest.mark.parametrize(
    "flags",
    [
        ("--policy", "best"),
        ("--speed", 0),
        ("--chart", "c.gif"),
        ("--cache-tokens", 9),
        ("--step-ms", "nan"),
        ("--max-model-len", 1),
    ],
    ids=str,
)
def test_invalid_options_are_rejected(trace, flags):
    result = invoke_dyn("replay", trace(line(0, 1, [0])), *flags)
    assert (result.returncode, flags[0] in result.stderr) == (2, True)
