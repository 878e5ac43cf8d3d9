"""The timing model of the sim backend, which `dyn replay` uses too."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from dyn_cli.backends.batching.scheduler import TokenChunk

DEFAULT_STEP_MS = 10
DEFAULT_PREFILL_TOKENS_PER_S = 20_000


@dataclass(frozen=True, slots=True)
class SimTiming:
    """A step takes `step_ms`, plus time for its prompt tokens, plus time for its context tokens.

    A rate of 0 leaves that term out.
    """

    step_ms: float
    prefill_tokens_per_s: float
    context_tokens_per_s: float = 0

    @classmethod
    def from_flags(cls, args: argparse.Namespace) -> Self:
        prefill_rate = args.prefill_tokens_per_s
        if prefill_rate is None:  # `--step-ms 0` alone turns off every delay
            prefill_rate = DEFAULT_PREFILL_TOKENS_PER_S if args.step_ms else 0
        return cls(args.step_ms, prefill_rate, args.context_tokens_per_s)

    def compute_step_s(self, chunks: Sequence[TokenChunk]) -> float:
        """Return how many seconds a step takes to compute these chunks."""
        seconds = self.step_ms / 1000
        if self.prefill_tokens_per_s:
            # A preempted sequence pays again for the prompt tokens that it recomputes.
            prompt_tokens = sum(
                min(chunk.end, prompt_length) - chunk.start
                for chunk in chunks
                if chunk.start < (prompt_length := len(chunk.seq.request.token_ids))
            )
            seconds += prompt_tokens / self.prefill_tokens_per_s
        if self.context_tokens_per_s:
            seconds += sum(chunk.end for chunk in chunks) / self.context_tokens_per_s
        return seconds
