"""Hands new requests to a busy vLLM together, so that fewer of its steps contain a prefill.

vLLM replays a step that only decodes as one CUDA graph. A step with a prefill runs piecewise, takes
several times as long on a small model, and holds up every running request. `vllm serve` gets such
batches by accident when its API server is overloaded. dyn's frontend is not, so it must make them.
"""

import math
from collections.abc import Sequence
from typing import Any

INTERVAL_S = 0.1
MIN_RUNNING = 16  # with fewer, one more slow step may cost them less than the wait costs


class PrefillBatcher:
    """Spaces the submissions to one data-parallel rank."""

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
    """Only where decode steps have their own CUDA graphs, and the user has set no policy."""
    flags = {arg.partition("=")[0].replace("_", "-") for arg in engine_args}
    if flags & {"--prefill-schedule-interval", "--enable-prefill-hold"}:
        return False
    mode = config.compilation_config.cudagraph_mode
    return bool(mode and mode.separate_routine())
