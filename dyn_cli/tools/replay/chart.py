"""A replay's figures as bars."""

import importlib.util
import sys
from pathlib import Path

from dyn_cli.core.errors import ConfigError
from dyn_cli.tools.replay.results import Report

_FORMATS = (".svg", ".png", ".pdf")


def check_chart(path: Path) -> None:
    """Before the replay, which takes a while."""
    if path.suffix.lower() not in _FORMATS:
        raise ConfigError(f"--chart: the name must end in one of {', '.join(_FORMATS)}.")
    if not path.parent.is_dir():
        raise ConfigError(f"--chart: there is no folder {path.parent}.")
    if not importlib.util.find_spec("matplotlib"):
        raise ConfigError(
            f"--chart needs matplotlib: `{sys.executable} -m pip install matplotlib`."
        )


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
    try:
        figure.savefig(path)
    except OSError as error:
        raise ConfigError(f"--chart: cannot write {path}: {error.strerror}.") from error
