"""One policy's run in figures, and the table of them."""

from collections import Counter
from collections.abc import Sequence

from msgspec import Struct

from dyn_cli.commands.percentiles import Spread, spread
from dyn_cli.commands.replay.simulation import Tally


class Result(Struct, frozen=True, kw_only=True):
    policy: str
    served: int
    rejected: int
    hit_rate: float
    first_token_ms: Spread
    inter_token_ms: Spread
    busiest_share: float
    """The busiest rank's requests over the mean."""
    utilization: float
    """The share of the ranks' time that went on prefill and context."""


class Report(Struct, frozen=True, kw_only=True):
    requests: int
    ranks: int
    hit_rate_ceiling: float
    results: Sequence[Result]


def summarize(policy: str, tally: Tally, ranks: int) -> Result:
    served = len(tally.first_token_s)
    return Result(
        policy=policy,
        served=served,
        rejected=tally.rejected,
        hit_rate=tally.cached_tokens / (tally.prompt_tokens or 1),
        first_token_ms=spread(Counter(tally.first_token_s)),
        inter_token_ms=spread(tally.gaps_s),
        busiest_share=max(tally.requests.values(), default=0) * ranks / (served or 1),
        utilization=tally.busy_s / (tally.end_s * ranks or 1),
    )


def as_table(report: Report) -> str:
    rows = [["policy", "hits", "first mean", "p50", "p90", "p99", "inter p50", "p99"]]
    rows[0] += ["busiest", "in use", "rejected"]
    for result in report.results:
        first, inter = result.first_token_ms, result.inter_token_ms
        times = (first.mean, first.p50, first.p90, first.p99, inter.p50, inter.p99)
        rows.append([result.policy, f"{result.hit_rate:.1%}", *(f"{ms:,.0f}" for ms in times)])
        rows[-1] += [
            f"{result.busiest_share:.2f}",
            f"{result.utilization:.0%}",
            str(result.rejected),
        ]
    name_width, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = [
        "  ".join([name.ljust(name_width), *map(str.rjust, rest, widths)]) for name, *rest in rows
    ]
    return "\n".join(
        [
            f"{report.requests:,} requests on {report.ranks} ranks. One cache without limit would "
            f"hit {report.hit_rate_ceiling:.1%} of their tokens.",
            "Times to the first token and between tokens are in milliseconds.",
            "",
            *lines,
        ]
    )
