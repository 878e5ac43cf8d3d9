"""The last step of an embedding model or a classifier, for engines that leave it to dyn."""

import math
from collections.abc import Sequence

from dyn_cli.core.model_tasks import PoolingConfig, PoolingParams


def apply_activation(
    logits: Sequence[float], config: PoolingConfig, params: PoolingParams
) -> Sequence[float]:
    """Return a classifier's scores, as vLLM and sentence-transformers compute them."""
    if params.use_activation is False or config.activation == "identity":
        return logits
    if config.activation == "sigmoid" or len(logits) == 1:
        return [(1 + math.tanh(logit / 2)) / 2 for logit in logits]  # `exp` could overflow
    highest = max(logits)
    weights = [math.exp(logit - highest) for logit in logits]
    total = sum(weights)
    return [weight / total for weight in weights]


def should_normalize(config: PoolingConfig, params: PoolingParams) -> bool:
    return config.normalizes if params.use_activation is None else params.use_activation
