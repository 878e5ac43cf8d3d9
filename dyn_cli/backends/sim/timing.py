"""How long the sim backend's steps take."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from dyn_cli.backends.batching.scheduler import TokenChunk

DEFAULT_STEP_MS = 10
DEFAULT_PREFILL_TOKENS_PER_S = 20_000


@dataclass(frozen=True, slots=True)
class SimTiming:
    """A rate of 0 means no waiting for that part."""

    step_ms: float
    prefill_tokens_per_s: float
    context_tokens_per_s: float = 0

    @classmethod
    def from_flags(cls, args: argparse.Namespace) -> Self:
        rate = args.prefill_tokens_per_s
        if rate is None:
            rate = DEFAULT_PREFILL_TOKENS_PER_S if args.step_ms else 0
        return cls(args.step_ms, rate, args.context_tokens_per_s)

    def step_s(self, chunks: Sequence[TokenChunk]) -> float:
        seconds = self.step_ms / 1000
        if self.prefill_tokens_per_s:  # which a preempted sequence pays again
            prompt_tokens = sum(
                min(chunk.end, end) - chunk.start
                for chunk in chunks
                if chunk.start < (end := len(chunk.job.request.token_ids))
            )
            seconds += prompt_tokens / self.prefill_tokens_per_s
        if self.context_tokens_per_s:
            seconds += sum(chunk.end for chunk in chunks) / self.context_tokens_per_s
        return seconds
