"""A histogram of the times between tokens, which is cheap enough to update for every token."""

from bisect import bisect_left

GAP_BUCKETS_S = (
    *(0.002, 0.005, 0.01, 0.015, 0.02, 0.03, 0.04, 0.05, 0.075),
    *(0.1, 0.15, 0.25, 0.5, 1, 2.5, 5, 10, 30),
)


class TokenGapHistogram:
    """One model's inter-token latencies. prometheus_client's class would take two locks."""

    def __init__(self) -> None:
        self.counts = [0] * (len(GAP_BUCKETS_S) + 1)
        self.total_s = 0.0

    def add(self, seconds: float, num_tokens: int) -> None:
        """Record an output. Tokens that arrive together share the time since the one before."""
        self.counts[bisect_left(GAP_BUCKETS_S, seconds / num_tokens)] += num_tokens
        self.total_s += seconds
