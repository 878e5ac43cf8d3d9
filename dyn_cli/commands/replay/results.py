"""The results of a replay, as JSON records, a table and a chart."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct

from dyn_cli.commands.replay.simulation import SimulationStats
from dyn_cli.commands.reporting import LatencySummary, save_figure, summarize_latencies
from dyn_cli.core.scaling import WorkerRange

_HEADERS = (
    *("policy", "hit rate", "TTFT mean", "p50", "p90", "p99", "ITL p50", "p99"),
    *("imbalance", "utilization", "rejected"),
)
_LEGEND = (
    "TTFT is the time to first token and ITL the inter-token latency, both in milliseconds.\n"
    "Imbalance is the busiest rank's number of requests, divided by the mean."
)


class PolicyResult(Struct, frozen=True, kw_only=True):
    """The result of one routing policy. The field names are the keys of `--json`."""

    policy: str
    served: int
    rejected: int
    """The number of requests that exceed the context length."""
    hit_rate: float
    """The cached share of the prompt tokens."""
    first_token_ms: LatencySummary
    inter_token_ms: LatencySummary
    busiest_share: float
    """The busiest rank's number of requests, divided by the mean."""
    utilization: float
    """The share of the ranks' time that was spent on prefill and attention."""
    workers: str
    """The number or the range of workers, as `--dyn-workers` takes it."""
    mean_workers: float
    """The mean number of workers, with prefill workers and those that are starting or draining."""
    peak_workers: int
    scaling_changes: int
    share_within_target: float
    """The share of the served requests whose first token came within the target."""


class ReplayReport(Struct, frozen=True, kw_only=True):
    """The results of all policies on one trace. The field names are the keys of `--json`."""

    requests: int
    ranks: int
    """The number of ranks, or under autoscaling, the most that are allowed."""
    ttft_target_s: float
    hit_rate_ceiling: float
    """The hit rate of a single cache of unlimited size, which no policy can exceed."""
    results: Sequence[PolicyResult]


def summarize_simulation(
    policy: str,
    stats: SimulationStats,
    workers: WorkerRange,
    prefill_workers: int,
    dp_size: int,
    ttft_target_s: float,
) -> PolicyResult:
    served = len(stats.first_token_s)
    mean_workers = workers.low if workers.is_fixed else stats.worker_s / (stats.duration_s or 1)
    mean_workers += prefill_workers
    ranks = mean_workers * dp_size
    num_routed = stats.requests_by_target.total()  # A split request counts on both of its ranks.
    return PolicyResult(
        policy=policy,
        served=served,
        rejected=stats.rejected,
        hit_rate=stats.cached_tokens / (stats.prompt_tokens or 1),
        first_token_ms=summarize_latencies(Counter(stats.first_token_s)),
        inter_token_ms=summarize_latencies(stats.inter_token_s),
        busiest_share=max(stats.requests_by_target.values(), default=0)
        * ranks
        / (num_routed if prefill_workers else served or 1),
        utilization=stats.busy_s / (stats.duration_s * ranks or 1),
        workers=str(workers),
        mean_workers=mean_workers,
        peak_workers=stats.peak_workers + prefill_workers,
        scaling_changes=stats.scaling_changes,
        share_within_target=sum(s <= ttft_target_s for s in stats.first_token_s) / (served or 1),
    )


def format_table(report: ReplayReport, *, shows_target: bool) -> str:
    rows = [_HEADERS, *map(_format_row, report.results)]
    name_width, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = [
        f"{report.requests:,} requests on {report.ranks} ranks. A single cache of unlimited size "
        f"would have a hit rate of {report.hit_rate_ceiling:.1%}.",
        _LEGEND,
        "",
    ]
    for name, *cells in rows:
        lines.append("  ".join([name.ljust(name_width), *map(str.rjust, cells, widths)]))
    if shows_target:
        lines += ["", *(_describe_scaling(each, report.ttft_target_s) for each in report.results)]
    return "\n".join(lines)


def _describe_scaling(result: PolicyResult, ttft_target_s: float) -> str:
    text = (
        f"Under {result.policy}, {result.share_within_target:.1%} of first tokens came within "
        f"{ttft_target_s:g} s."
    )
    if result.workers.isdigit():
        return text
    return (
        f"{text} There were {result.mean_workers:.1f} workers on average and {result.peak_workers} "
        f"at most, with {result.scaling_changes} changes."
    )


def _format_row(result: PolicyResult) -> tuple[str, ...]:
    ttft, itl = result.first_token_ms, result.inter_token_ms
    return (
        result.policy,
        f"{result.hit_rate:.1%}",
        *(f"{ms:,.0f}" for ms in (ttft.mean, ttft.p50, ttft.p90, ttft.p99, itl.p50, itl.p99)),
        f"{result.busiest_share:.2f}",
        f"{result.utilization:.0%}",
        str(result.rejected),
    )


def save_chart(report: ReplayReport, path: Path) -> None:
    """Draw the hit rate and the latencies as bar charts, with one bar for each policy."""
    from matplotlib.figure import Figure  # an optional dependency

    results = report.results
    panels = {
        "Cache hit rate, %": [100 * r.hit_rate for r in results],
        "Time to first token, mean ms": [r.first_token_ms.mean for r in results],
        "Time to first token, p99 ms": [r.first_token_ms.p99 for r in results],
        "Inter-token latency, p99 ms": [r.inter_token_ms.p99 for r in results],
    }
    figure = Figure(figsize=(13, 1.4 + 0.4 * len(results)), layout="constrained")
    figure.suptitle(f"{report.requests:,} requests on {report.ranks} ranks")
    all_axes = figure.subplots(1, len(panels), sharey=True)
    for axes, (title, values) in zip(all_axes, panels.items(), strict=True):
        axes.bar_label(axes.barh([r.policy for r in results], values), fmt="{:,.0f}", padding=3)
        axes.set_title(title)
        axes.margins(x=0.3)
    hit_axes = all_axes[0]
    hit_axes.axvline(100 * report.hit_rate_ceiling, color="gray", linestyle=":", label="ceiling")
    hit_axes.legend(loc="lower right")
    hit_axes.invert_yaxis()
    save_figure(figure, path)
