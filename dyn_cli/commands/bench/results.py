"""Collects a benchmark's measurements, and presents them as a result, a table and a chart."""

import time
from collections import Counter
from itertools import accumulate, pairwise
from pathlib import Path

from msgspec import Struct
from msgspec.structs import astuple

from dyn_cli.commands.bench.response import TimedResponse
from dyn_cli.commands.reporting import LatencySummary, save_figure, summarize_latencies

_LATENCY_DIGITS = 5  # histograms have 10-microsecond buckets, which bounds their memory
_MAX_ERRORS_SHOWN = 5
_BUSY_CLIENT_CPU_SHARE = 0.8


class BenchResult(Struct, frozen=True, kw_only=True):
    """The result of a run. The field names are the keys of `--json` and the names in `--require`.

    Token counts and latencies cover only the requests that succeeded.
    """

    requests: int
    failed: int
    errors: dict[str, int]
    """The number of failed requests for each error message, most frequent first."""
    duration_s: float
    requests_per_s: float
    prompt_tokens: int
    output_tokens: int
    output_tokens_per_s: float
    cache_hit_rate: float | None
    """The cached share of the prompt tokens, or None if the server does not report it."""
    first_token_ms: LatencySummary
    inter_token_ms: LatencySummary
    total_ms: LatencySummary
    client_cpu_share: float
    """The share of one core that `dyn bench` itself used. Near 1, the client is the bottleneck."""


class BenchRecorder:
    """Accumulates the responses of a run, whose clock starts when the recorder is created."""

    def __init__(self) -> None:
        self.first_token_s: Counter[float] = Counter()
        self.inter_token_s: Counter[float] = Counter()
        self.total_s: Counter[float] = Counter()
        self.chunks_by_second: Counter[int] = Counter()
        self._requests = 0
        self._errors: Counter[str] = Counter()
        self._prompt_tokens = 0
        self._output_tokens = 0
        self._cached_tokens: int | None = None
        self._started_at = time.perf_counter()
        self._initial_cpu_s = time.process_time()

    def record(self, response: TimedResponse) -> None:
        self._requests += 1
        if response.error:
            self._errors[response.error] += 1
            return
        times = response.token_times
        self.first_token_s[round(times[0] - response.sent_at, _LATENCY_DIGITS)] += 1
        self.inter_token_s.update([round(b - a, _LATENCY_DIGITS) for a, b in pairwise(times)])
        self.total_s[round(response.ended_at - response.sent_at, _LATENCY_DIGITS)] += 1
        self.chunks_by_second.update([int(at - self._started_at) for at in times])
        self._output_tokens += response.output_tokens
        if response.usage:
            self._prompt_tokens += response.usage.prompt_tokens
            if response.usage.cached_tokens is not None:
                self._cached_tokens = (self._cached_tokens or 0) + response.usage.cached_tokens

    def summarize(self) -> BenchResult:
        """Return the result of a run that ends now."""
        duration_s = time.perf_counter() - self._started_at
        failed = self._errors.total()
        cache_hit_rate = None
        if self._cached_tokens is not None:
            cache_hit_rate = round(self._cached_tokens / (self._prompt_tokens or 1), 4)
        return BenchResult(
            requests=self._requests,
            failed=failed,
            errors=dict(self._errors.most_common()),
            duration_s=round(duration_s, 3),
            requests_per_s=round((self._requests - failed) / duration_s, 2),
            prompt_tokens=self._prompt_tokens,
            output_tokens=self._output_tokens,
            output_tokens_per_s=round(self._output_tokens / duration_s, 2),
            cache_hit_rate=cache_hit_rate,
            first_token_ms=summarize_latencies(self.first_token_s),
            inter_token_ms=summarize_latencies(self.inter_token_s),
            total_ms=summarize_latencies(self.total_s),
            client_cpu_share=round((time.process_time() - self._initial_cpu_s) / duration_s, 2),
        )


def format_table(result: BenchResult) -> str:
    hits = "not reported by the server"
    if result.cache_hit_rate is not None:
        hits = f"{result.cache_hit_rate:.1%} of prompt tokens"
    lines = [
        f"Requests     {result.requests:,} in {result.duration_s:,.1f} s, {result.failed:,} failed",
        f"Throughput   {result.requests_per_s:,.1f} requests/s, "
        f"{result.output_tokens_per_s:,.1f} output tokens/s",
        f"Tokens       {result.prompt_tokens:,} prompt, {result.output_tokens:,} output",
        f"Cache hits   {hits}",
        "",
        f"{'Latency (ms)':20}"
        + "".join(f"{name:>11}" for name in LatencySummary.__struct_fields__),
    ]
    for title, summary in (
        ("Time to first token", result.first_token_ms),
        ("Inter-token", result.inter_token_ms),
        ("End-to-end", result.total_ms),
    ):
        lines.append(f"{title:20}" + "".join(f"{ms:11,.1f}" for ms in astuple(summary)))
    notes = [f"{count:,} failed with: {error}" for error, count in result.errors.items()]
    notes = notes[:_MAX_ERRORS_SHOWN]
    if result.client_cpu_share > _BUSY_CLIENT_CPU_SHARE:
        notes.append(
            "dyn bench itself kept a CPU core busy, so the server may be faster than this."
        )
    return "\n".join([*lines, "", *notes]).rstrip()


def save_chart(recorder: BenchRecorder, title: str, path: Path) -> None:
    """Draw the cumulative distribution of each latency, and the output over time."""
    from matplotlib.figure import Figure  # an optional dependency

    figure = Figure(figsize=(13, 3.4), layout="constrained")
    figure.suptitle(title, parse_math=False)
    *latency_axes, timeline = figure.subplots(1, 4)
    histograms = {
        "Time to first token": recorder.first_token_s,
        "Inter-token latency": recorder.inter_token_s,
        "End-to-end latency": recorder.total_s,
    }
    for axes, (name, histogram) in zip(latency_axes, histograms.items(), strict=True):
        latencies, total = sorted(histogram), histogram.total()
        percentages = [100 * n / total for n in accumulate(histogram[s] for s in latencies)]
        axes.step([1000 * s for s in latencies], percentages, where="post")
        axes.set(title=name, xlabel="ms", xlim=(0, None), ylim=(0, 101))
        axes.grid(alpha=0.3)
    latency_axes[0].set_ylabel("% at or below")
    chunks = recorder.chunks_by_second
    timeline.bar(list(chunks), list(chunks.values()), 1, align="edge")
    timeline.set(title="Streamed chunks per second", xlabel="s")
    save_figure(figure, path)
