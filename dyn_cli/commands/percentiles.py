"""Percentiles of many times."""

from bisect import bisect_left
from collections import Counter
from itertools import accumulate
from statistics import fmean

from msgspec import Struct


class Spread(Struct, frozen=True):
    """In milliseconds."""

    mean: float
    p50: float
    p90: float
    p99: float
    max: float


NO_TIMES = Spread(0, 0, 0, 0, 0)


def spread(seconds: Counter[float]) -> Spread:
    if not (values := sorted(seconds)):
        return NO_TIMES
    counts = [seconds[value] for value in values]
    below = list(accumulate(counts))
    percentiles = (values[bisect_left(below, share * below[-1])] for share in (0.5, 0.9, 0.99, 1))
    return Spread(*(round(1000 * s, 2) for s in (fmean(values, counts), *percentiles)))
