"""One sequence's way through the engine and the postprocessor."""

from collections.abc import Callable
from contextlib import aclosing
from dataclasses import dataclass

from dyn_cli.core.engine import Engine
from dyn_cli.core.errors import EngineError
from dyn_cli.core.processing import Postprocessor
from dyn_cli.core.request import EngineOutput, FinishReason, Request, Sampling
from dyn_cli.link.messages import Output
from dyn_cli.worker.scoring import scores_of
from dyn_cli.worker.shaping import Shaper
from dyn_cli.worker.speculation import SpeculationTally
from dyn_cli.worker.spellings import Spellings


@dataclass(frozen=True, slots=True)
class Pipeline:
    engine: Engine
    postprocessor: Postprocessor
    shaper: Shaper
    spellings: Spellings
    tally: SpeculationTally

    async def run(self, stream: int, request: Request, emit: Callable[[Output], None]) -> None:
        if asked := request.structured_outputs:
            request, answer = await self.shaper.begin(request, asked)
        else:
            answer = self.postprocessor.begin(request)
        sampling, spell = request.sampling, None
        if sampling.logprobs is not None or sampling.prompt_logprobs is not None:
            spell = await self.spellings.load("logprobs")
        generated, speculation, first = 0, None, True
        try:
            async with aclosing(self.engine.generate(request)) as outputs:
                async for output in outputs:
                    delta = answer.push(*_within_limits(output, generated, sampling))
                    used, scores = len(delta.token_ids), None
                    if spell:
                        scores = scores_of(request, output, used, spell, first=first)
                    generated, first = generated + used, False
                    speculation = output.speculation or speculation
                    emit(Output(stream, delta, output.cached_tokens, scores=scores))
                    if delta.finish:
                        return
            raise EngineError("The engine ended the answer without finishing it.")
        finally:
            if speculation:
                self.tally.count(request, generated, speculation)


def _within_limits(
    output: EngineOutput, generated: int, sampling: Sampling
) -> tuple[list[int], FinishReason | None]:
    """Engines differ here. SGLang, for one, lets `ignore_eos` cover every stop token."""
    for used, token_id in enumerate(output.token_ids, 1):
        if token_id in sampling.stop_token_ids and generated + used > sampling.min_tokens:
            return output.token_ids[:used], "stop"
        if generated + used >= sampling.max_tokens:
            return output.token_ids[:used], "length"
    return output.token_ids, output.finish
