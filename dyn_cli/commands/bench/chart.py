"""A run's latencies as distributions, and its output over time."""

from itertools import accumulate
from pathlib import Path

from dyn_cli.commands.bench.results import Tally
from dyn_cli.commands.charts import save_chart


def draw_chart(tally: Tally, title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(13, 3.4), layout="constrained")
    figure.suptitle(title, parse_math=False)
    *axes, timeline = figure.subplots(1, 4)
    panels = {
        "First token": tally.first_token_s,
        "Inter-token": tally.gaps_s,
        "Total": tally.total_s,
    }
    for axis, (name, counts) in zip(axes, panels.items(), strict=True):
        times, total = sorted(counts), counts.total()
        shares = [100 * n / total for n in accumulate(counts[seconds] for seconds in times)]
        axis.step([1000 * seconds for seconds in times], shares, where="post")
        axis.set(title=name, xlabel="ms", xlim=(0, None), ylim=(0, 101))
        axis.grid(alpha=0.3)
    axes[0].set_ylabel("% at or below")
    timeline.bar([*tally.tokens_by_second], [*tally.tokens_by_second.values()], 1, align="edge")
    timeline.set(title="Token events per second", xlabel="s")
    save_chart(figure, path)
