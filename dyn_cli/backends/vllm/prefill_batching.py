"""Submits new requests to a busy vLLM in batches, so that fewer of its steps contain a prefill.

vLLM replays a decode-only step as one CUDA graph. A step with a prefill runs piecewise, takes
several times as long on a small model, and delays every running request. `vllm serve` batches new
requests by accident when its API server is overloaded. dyn's frontend keeps up, so dyn has to
batch them deliberately.

This module does not import vLLM, so that it can be tested without it.
"""

import math
from collections.abc import Sequence
from typing import Any

INTERVAL_S = 0.1
# With fewer running requests, an extra slow step may cost less in total than the wait does.
MIN_RUNNING = 16


class PrefillBatcher:
    """Limits submissions to one data-parallel rank to one batch every `INTERVAL_S`."""

    def __init__(self) -> None:
        self._batch_time = -math.inf

    def choose_delay(self, now: float, running: int) -> float:
        """Return the seconds that a request should wait, which is at most `INTERVAL_S`."""
        if running < MIN_RUNNING:
            return 0
        if now > self._batch_time:
            self._batch_time = max(now, self._batch_time + INTERVAL_S)
        return self._batch_time - now


def should_batch_prefills(config: Any, engine_args: Sequence[str]) -> bool:
    """Return whether decode steps have their own CUDA graphs and the user set no prefill policy."""
    flags = {arg.partition("=")[0].replace("_", "-") for arg in engine_args}
    if flags & {"--prefill-schedule-interval", "--enable-prefill-hold"}:
        return False
    mode = config.compilation_config.cudagraph_mode
    return bool(mode and mode.separate_routine())
