"""Searches for the cheapest fixed size and autoscaling range that meet a first-token target."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from pathlib import Path

from msgspec import Struct

from dyn_cli.commands.replay.results import PolicyResult
from dyn_cli.commands.reporting import save_figure
from dyn_cli.core.scaling import MAX_WORKERS, WorkerRange

_MIN_GAIN = 0.02  # If twice the workers shorten the mean wait by less, queues are not its cause.


class SizingReport(Struct, frozen=True, kw_only=True):
    """The result of the search. The field names are the keys of `--json`."""

    ttft_target_s: float
    target_share: float
    cheapest_fixed: PolicyResult | None
    cheapest_range: PolicyResult | None
    results: Sequence[PolicyResult]
    """Every size that was simulated."""


def search_sizes(
    simulate: Callable[[WorkerRange], PolicyResult], ttft_target_s: float, target_share: float
) -> SizingReport:
    """Double the number of workers until the target is met, and then bisect."""
    results: dict[WorkerRange, PolicyResult] = {}

    def run(low: int, high: int) -> PolicyResult:
        limits = WorkerRange(low, high)
        if limits not in results:
            results[limits] = simulate(limits)
        return results[limits]

    def meets_target(result: PolicyResult) -> bool:
        return result.share_within_target >= target_share

    def find_cheapest(*, is_fixed: bool) -> PolicyResult | None:
        tried = (result for limits, result in results.items() if limits.is_fixed == is_fixed)
        return min(filter(meets_target, tried), key=lambda each: each.mean_workers, default=None)

    size = 1
    while not meets_target(run(size, size)) and size < MAX_WORKERS:
        mean_ms = run(size, size).first_token_ms.mean
        size *= 2
        if run(size, size).first_token_ms.mean >= mean_ms * (1 - _MIN_GAIN):
            break
    if meets_target(run(size, size)):
        size = bisect_left(range(size), True, size // 2 + 1, key=lambda n: meets_target(run(n, n)))
        # The upper end leaves room to clear the backlog that builds up while workers start.
        high = min(2 * size, MAX_WORKERS)
        bisect_left(range(size), True, 1, key=lambda low: meets_target(run(low, high)))
    return SizingReport(
        ttft_target_s=ttft_target_s,
        target_share=target_share,
        cheapest_fixed=find_cheapest(is_fixed=True),
        cheapest_range=find_cheapest(is_fixed=False),
        results=[results[limits] for limits in sorted(results, key=lambda r: (not r.is_fixed, r))],
    )


def format_sizing(report: SizingReport) -> str:
    target = f"{report.target_share:.0%} of first tokens within {report.ttft_target_s:g} s"
    lines = ["workers  mean workers  within target  TTFT p50, ms  TTFT p99, ms  hit rate"]
    for each in report.results:
        ttft = each.first_token_ms
        lines.append(
            f"{each.workers:7}{each.mean_workers:14.1f}{each.share_within_target:15.1%}"
            f"{ttft.p50:14,.0f}{ttft.p99:14,.0f}{each.hit_rate:10.1%}"
        )
    fixed, scaled = report.cheapest_fixed, report.cheapest_range
    if not fixed:
        reason = "The prompts take that long to prefill even on an idle worker"
        return "\n".join([*lines, "", f"No number of workers gives {target}. {reason}."])
    lines += ["", f"The cheapest fixed size for {target} is --dyn-workers {fixed.workers}."]
    if scaled:
        lines.append(
            f"The cheapest range is --dyn-workers {scaled.workers}, which uses "
            f"{scaled.mean_workers:.1f} workers on average."
        )
    else:
        lines.append("No autoscaling range that starts below that size meets the target.")
    return "\n".join(lines)


def save_sizing_chart(report: SizingReport, path: Path) -> None:
    """Plot the share of first tokens within the target against the mean number of workers."""
    from matplotlib.figure import Figure  # an optional dependency

    figure = Figure(figsize=(8, 5), layout="constrained")
    axes = figure.subplots()
    for label, style, is_fixed in (("Fixed size", "o-", True), ("Autoscaling range", "s", False)):
        results = [each for each in report.results if each.workers.isdigit() == is_fixed]
        points = [(each.mean_workers, 100 * each.share_within_target) for each in results]
        axes.plot([x for x, _ in points], [y for _, y in points], style, label=label)
        for result, point in zip(results, points, strict=True):
            axes.annotate(result.workers, point, (5, -12), textcoords="offset points")
    axes.axhline(100 * report.target_share, color="gray", linestyle=":", label="Target")
    axes.set_xlabel("Mean number of workers")
    axes.set_ylabel(f"First tokens within {report.ttft_target_s:g} s, %")
    axes.legend(loc="lower right")
    save_figure(figure, path)
