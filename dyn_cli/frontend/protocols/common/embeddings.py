"""Shortens an embedding to the number of dimensions that a client asks for."""

import math
from collections.abc import Sequence

from dyn_cli.core.errors import InvalidRequest

MAX_INLINE_VALUES = 2**14
"""The most numbers to write on the event loop. Writing more would pause other clients' streams."""


def shorten_embedding(vector: Sequence[float], dimensions: int) -> Sequence[float]:
    """Keep the leading dimensions. A vector of length 1 is scaled to have that length again."""
    if dimensions > len(vector):
        raise InvalidRequest(
            f"dimensions is {dimensions}, and this model's embeddings have {len(vector)}.",
            "dimensions",
        )
    if dimensions == len(vector):
        return vector
    kept = vector[:dimensions]
    scale = math.hypot(*kept) if math.isclose(math.hypot(*vector), 1, rel_tol=0.01) else 1
    return [value / (scale or 1) for value in kept]
