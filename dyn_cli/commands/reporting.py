"""The latency summaries and chart files that `dyn bench` and `dyn replay` both produce."""

import importlib.util
import sys
from bisect import bisect_left
from collections import Counter
from itertools import accumulate
from pathlib import Path
from statistics import fmean
from typing import Any

from msgspec import Struct

from dyn_cli.core.errors import ConfigError

_CHART_FORMATS = (".svg", ".png", ".pdf")


class LatencySummary(Struct, frozen=True):
    """The mean and the percentiles of a set of latencies, in milliseconds."""

    mean: float
    p50: float
    p90: float
    p99: float
    max: float


NO_SAMPLES = LatencySummary(0, 0, 0, 0, 0)
"""The summary of no latencies at all. Compare with `is`, since real latencies can round to 0."""


def summarize_latencies(histogram_s: Counter[float]) -> LatencySummary:
    """Summarize a histogram that counts how often each latency, in seconds, occurred."""
    if not histogram_s:
        return NO_SAMPLES
    latencies = sorted(histogram_s)
    counts = [histogram_s[latency] for latency in latencies]
    cumulative = list(accumulate(counts))
    percentiles = [
        latencies[bisect_left(cumulative, quantile * cumulative[-1])]
        for quantile in (0.5, 0.9, 0.99, 1)
    ]
    return LatencySummary(*(round(1000 * s, 2) for s in (fmean(latencies, counts), *percentiles)))


def check_chart_path(path: Path) -> None:
    """Reject a `--chart` that could not be saved, so that a long run does not fail at its end."""
    if path.suffix.lower() not in _CHART_FORMATS:
        raise ConfigError(f"--chart: the file name must end in one of {', '.join(_CHART_FORMATS)}.")
    if not path.parent.is_dir():
        raise ConfigError(f"--chart: the directory {path.parent} does not exist. Create it first.")
    if not importlib.util.find_spec("matplotlib"):
        raise ConfigError(
            f"--chart needs matplotlib. Install it: `{sys.executable} -m pip install matplotlib`."
        )


def save_figure(figure: Any, path: Path) -> None:
    """Save a matplotlib figure, in the format that the path's suffix names."""
    try:
        figure.savefig(path)
    except OSError as error:
        raise ConfigError(f"--chart: cannot write {path}: {error.strerror}.") from error
