"""One sequence's way through the engine and the postprocessor."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import aclosing
from dataclasses import dataclass, field

from dyn_cli.core.engine import Engine
from dyn_cli.core.errors import EngineError
from dyn_cli.core.processing import Postprocessor
from dyn_cli.core.request import EngineOutput, FinishReason, Sampling
from dyn_cli.ipc.link import GenerateRequest, SequenceOutput
from dyn_cli.worker.logprobs import LazyTokenBytes, scores_of
from dyn_cli.worker.migration import ResumedAnswer, continuation
from dyn_cli.worker.output_log import LoggedAnswer
from dyn_cli.worker.speculation import SpeculationTally
from dyn_cli.worker.structured_output.manager import StructuredOutputManager
from dyn_cli.worker.watchdog import EngineWatchdog


@dataclass(frozen=True, slots=True)
class RequestRunner:
    engine: Engine
    postprocessor: Postprocessor
    shaper: StructuredOutputManager
    spellings: LazyTokenBytes
    tally: SpeculationTally
    progress: defaultdict[int, EngineWatchdog] = field(
        default_factory=lambda: defaultdict(EngineWatchdog)
    )
    """By rank."""
    logs_outputs: bool = False
    logs_deltas: bool = False

    async def run(self, order: GenerateRequest, emit: Callable[[SequenceOutput], None]) -> None:
        request = order.request
        if asked := request.structured_outputs:
            request, answer = await self.shaper.begin(request, asked)
        else:
            answer = self.postprocessor.begin(request)
        sampling, generated = request.sampling, 0
        if sent := order.sent:
            request = continuation(request, sent.token_ids, self.engine.info)
            answer, generated = ResumedAnswer(answer, sent), len(sent.token_ids)
        if self.logs_outputs:
            answer = LoggedAnswer(answer, request.id, logs_deltas=self.logs_deltas)
        spell, progress = None, self.progress[request.dp_rank]
        if sampling.logprobs is not None or sampling.prompt_logprobs is not None:
            spell = await self.spellings.load("logprobs")
        speculation, first = None, True
        progress.begin(request)
        try:
            async with aclosing(self.engine.generate(request)) as outputs:
                async for output in outputs:
                    progress.is_made = True
                    token_ids, finish = _within_limits(output, generated, sampling)
                    delta = answer.push(token_ids, finish)
                    used, scores = len(delta.token_ids), None
                    if spell:
                        scores = scores_of(request, output, used, spell, first=first)
                    generated, first = generated + used, False
                    speculation = output.speculation or speculation
                    emit(SequenceOutput(order.stream, delta, output.cached_tokens, None, scores))
                    if delta.finish:
                        return
            raise EngineError("The engine ended the answer without finishing it.")
        finally:
            progress.end(request)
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
