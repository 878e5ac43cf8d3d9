"""A replay's figures as bars."""

from pathlib import Path

from dyn_cli.commands.charts import save_chart
from dyn_cli.commands.replay.results import Report


def draw_chart(report: Report, path: Path) -> None:
    from matplotlib.figure import Figure

    results = report.results
    panels = {
        "Cache hits, %": [100 * r.hit_rate for r in results],
        "First token, mean ms": [r.first_token_ms.mean for r in results],
        "First token, p99 ms": [r.first_token_ms.p99 for r in results],
        "Between tokens, p99 ms": [r.inter_token_ms.p99 for r in results],
    }
    figure = Figure(figsize=(13, 1.4 + 0.4 * len(results)), layout="constrained")
    figure.suptitle(f"{report.requests:,} requests on {report.ranks} ranks")
    axes = figure.subplots(1, len(panels), sharey=True)
    for axis, (title, values) in zip(axes, panels.items(), strict=True):
        axis.bar_label(axis.barh([r.policy for r in results], values), fmt="{:,.0f}", padding=3)
        axis.set_title(title)
        axis.margins(x=0.3)
    axes[0].axvline(100 * report.hit_rate_ceiling, color="gray", linestyle=":", label="ceiling")
    axes[0].legend(loc="lower right")
    axes[0].invert_yaxis()
    save_chart(figure, path)
