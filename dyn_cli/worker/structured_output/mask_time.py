"""Ends a request whose grammar slows down an engine that computes token masks inside its step.

Only a grammar that a client wrote itself can be ambiguous enough for that. The engine does not say
what a mask costs, so the worker computes the same masks beside it, and times them.
"""

import asyncio
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing

from dyn_cli.core.errors import GrammarFailed
from dyn_cli.core.grammar import Grammar
from dyn_cli.core.request import EngineOutput
from dyn_cli.grammar.libraries import GrammarLibraries, accept_token, compute_token_mask

_BURST_TOKENS = 16  # a few slow masks in a row are normal


async def limit_mask_time(
    outputs: AsyncGenerator[EngineOutput, None],
    grammar: Grammar,
    grammars: GrammarLibraries,
    max_mask_s: float,
) -> AsyncGenerator[EngineOutput, None]:
    """Yield `outputs`, until the masks take more than `max_mask_s` of CPU time on average."""
    vocabulary, excess_s = grammars.vocabulary, 0.0

    def time_masks(token_ids: list[int]) -> float:
        started_at = time.thread_time()
        for token_id in token_ids:
            if token_id in vocabulary.eos_token_ids:
                break
            accept_token(matcher, token_id)
            compute_token_mask(matcher, vocabulary)
        return time.thread_time() - started_at

    async with aclosing(outputs):
        matcher = await grammars.create_matcher(grammar)
        async for output in outputs:
            yield output
            spent_s = await asyncio.to_thread(time_masks, output.token_ids)
            excess_s = max(0, excess_s + spent_s - max_mask_s * len(output.token_ids))
            if excess_s > _BURST_TOKENS * max_mask_s:
                raise GrammarFailed(
                    f"The grammar takes over {max_mask_s * 1000:g} ms for each token, which slows "
                    "down other requests (--dyn-max-mask-time). Make it less ambiguous.",
                    "structured_outputs",
                )
