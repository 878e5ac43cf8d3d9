import json

import pytest

from dyn_cli.commands.bench.response import TimedResponse
from dyn_cli.commands.bench.results import BenchRecorder
from tests.support.cli import invoke_dyn
from tests.support.server import free_port


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        ("-c 1 --rate 1", 2, "Keep one"),
        ("--workload synthetic --turns 2", 2, "--turns has no meaning"),
        ("--workload best", 2, "must be one of synthetic"),
        ("--workload agent --completions", 2, "Remove --completions"),
        ("--speed 2", 2, "needs --trace FILE"),
        ("--timeout 0", 2, "--timeout must be a number above 0"),
        ("--extra []", 2, "--extra must be a JSON object"),
        ("--require fast", 2, "must look like"),
        ("-n 0", 2, "must be from 1"),
        ("--require ttft<1", 2, "first_token_ms"),
        ("", 1, "Cannot reach a server"),
    ],
)
def test_invalid_options_and_a_missing_server_are_reported(flags, status, message):
    result = invoke_dyn("bench", f"127.0.0.1:{free_port()}", *flags.split())
    assert (result.returncode, message in result.stderr, result.stdout) == (status, True, "")


def test_latencies_count_only_the_chunks_that_have_output(monkeypatch):
    response, recorder, times = (
        TimedResponse(sent_at=1),
        BenchRecorder(),
        iter([1.25, 1.5, 2.0, 3.0, 1e9]),
    )
    monkeypatch.setattr("time.perf_counter", lambda: next(times))
    deltas = [{"role": "assistant"}, {"content": "a"}, {"reasoning": "b"}, {"content": "c"}]
    choices = [*({"delta": delta} for delta in deltas), {"finish_reason": "stop"}]
    for byte in "".join(f"data: {json.dumps({'choices': [c]})}\r\n\r\n" for c in choices).encode():
        response.feed(bytes([byte]))
    response.finish()
    recorder.record(response)
    result = recorder.summarize()
    monkeypatch.undo()
    assert (result.first_token_ms.p50, result.total_ms.p50) == (250, 2000)
    assert (result.inter_token_ms.mean, result.inter_token_ms.max, response.text) == (
        375,
        500,
        "ac",
    )
