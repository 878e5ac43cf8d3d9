"""Simulated embeddings and scores, in which texts that share tokens are alike."""

import asyncio
import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass

from dyn_cli.backends.common.pooling import apply_activation, should_normalize
from dyn_cli.core.model_tasks import ModelTask, PoolingConfig
from dyn_cli.core.request import Request

_DIMENSIONS = 384


@dataclass(frozen=True, slots=True)
class SimPooler:
    """Sleeps for one step, and then computes each result from its tokens alone."""

    task: ModelTask
    config: PoolingConfig
    step_s: float

    async def pool_batch(self, requests: list[Request]) -> list[Sequence[float]]:
        await asyncio.sleep(self.step_s)
        return list(map(self._embed if self.task == "embed" else self._classify, requests))

    def _embed(self, request: Request) -> list[float]:
        """Count the tokens, each in the dimension that its checksum picks."""
        assert request.pooling
        counts = [0.0] * _DIMENSIONS
        for token_id in request.token_ids:
            counts[zlib.crc32(token_id.to_bytes(4)) % _DIMENSIONS] += 1
        scale = math.hypot(*counts) if should_normalize(self.config, request.pooling) else 1
        return [count / scale for count in counts]

    def _classify(self, request: Request) -> Sequence[float]:
        """Give the first label a logit of 1 for each repeated token, as a match in a pair is."""
        assert request.pooling
        repeats = len(request.token_ids) - len(set(request.token_ids))
        logits = [float(repeats), *[0.0] * (len(self.config.labels) - 1)]
        return apply_activation(logits, self.config, request.pooling)
