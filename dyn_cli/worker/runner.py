"""Drives one sequence through the engine and the postprocessor."""

import asyncio
from array import array
from collections import Counter, defaultdict
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import dataclass, field
from functools import partial

import msgspec
from msgspec.structs import replace

from dyn_cli.core.errors import EngineError, HandoffFailed
from dyn_cli.core.grammar import EbnfConstraint
from dyn_cli.core.media import MediaExpansion
from dyn_cli.core.model_card import ModelCard
from dyn_cli.core.request import Delta, EngineOutput, FinishReason, Request, Sampling
from dyn_cli.core.scaling import PrefillMeter
from dyn_cli.grammar.libraries import GrammarLibraries
from dyn_cli.ipc.link import GenerateRequest, IsolationState, SequenceOutput
from dyn_cli.processing.parsers.deltas import OutputStream
from dyn_cli.worker.handles import EngineHandle, PostprocessorHandle
from dyn_cli.worker.isolation import SuspectIsolator
from dyn_cli.worker.logprobs import build_output_logprobs
from dyn_cli.worker.migration import ResumedOutputStream
from dyn_cli.worker.output_log import OutputLogger
from dyn_cli.worker.plugins import validate_as
from dyn_cli.worker.reasoning.budget import ThinkingBudgetEnforcer
from dyn_cli.worker.reasoning.counting import ReasoningCounter
from dyn_cli.worker.speculation import SpeculationStats
from dyn_cli.worker.split import apply_handoff, build_prefill_request
from dyn_cli.worker.structured_output.manager import StructuredOutputManager
from dyn_cli.worker.structured_output.mask_time import limit_mask_time
from dyn_cli.worker.structured_output.resumption import SequenceResumer
from dyn_cli.worker.vocabulary import LazyVocabulary
from dyn_cli.worker.watchdog import EngineWatchdog


@dataclass(frozen=True, slots=True)
class RequestRunner:
    """Runs the sequences of all of a worker's links. Each sequence is one call of `run`."""

    card: ModelCard
    engine: EngineHandle
    postprocessor: PostprocessorHandle
    structured_outputs: StructuredOutputManager
    vocabulary: LazyVocabulary
    grammars: GrammarLibraries
    speculation: SpeculationStats
    max_mask_time_s: float = 0
    watchdogs: defaultdict[int, EngineWatchdog] = field(
        default_factory=lambda: defaultdict(EngineWatchdog)
    )
    """The watchdog of each data-parallel rank."""
    prefill_meters: defaultdict[int, PrefillMeter] = field(
        default_factory=lambda: defaultdict(PrefillMeter)
    )
    requests_by_adapter: Counter[str | None] = field(default_factory=Counter)
    isolator: SuspectIsolator = field(default_factory=SuspectIsolator)
    log_outputs: bool = False
    log_deltas: bool = False

    async def run(
        self,
        message: GenerateRequest,
        emit: Callable[[SequenceOutput], None],
        report: Callable[[IsolationState], None],
    ) -> None:
        """Generate one sequence, and pass its outputs to `emit`. Cancel the task to abort it.

        An engine step gives several outputs if it changes between reasoning, content and tool
        calls. The last of them carries the step's token ids, logprobs and finish reason. They are
        emitted with no `await` in between, so that they travel in one frame.
        """
        if message.request.pooling or message.expands_media:
            emit(await self._compute_result(message, report))
            return
        if message.transfer and message.transfer.prefills_only:
            await self._prefill(message, emit, report)
            return
        message = apply_handoff(message, self.engine)
        request, stream = await self._prepare(message)
        # Use the original limits, because the engine's request may have others.
        sampling = message.request.sampling
        emitted = message.emitted.token_ids if message.emitted else []
        generated, token_bytes = len(emitted), None
        if sampling.logprobs is not None or sampling.prompt_logprobs is not None:
            token_bytes = (await self.vocabulary.load("logprobs")).token_bytes
        if self.log_outputs:
            emit = OutputLogger(emit, request.id, log_deltas=self.log_deltas).emit
        if message.emitted:  # The frontend already has the prompt's logprobs.
            request = replace(request, sampling=replace(request.sampling, prompt_logprobs=None))
        stream_id, watchdog = message.stream_id, self.watchdogs[request.dp_rank]
        counter = ReasoningCounter(stream) if request.chat else None
        speculation, logprobs = None, None
        generate = partial(self._generate, request, emitted)
        outputs = await self._start(message, generate, report)
        watchdog.add_request(request, generated)
        try:
            async with aclosing(outputs):
                async for output in outputs:
                    watchdog.has_progressed = True
                    token_ids, finish = _apply_stop_conditions(output, generated, sampling)
                    if len(token_ids) > 1 and counter and not counter.has_answer_begun:
                        deltas, reasoning_end = counter.push(token_ids, finish)
                        reasoning_end += generated
                    else:
                        deltas, reasoning_end = stream.push_ordered(token_ids, finish), 0
                    last = deltas.pop()
                    used = len(last.token_ids)
                    generated += used
                    speculation = output.speculation or speculation
                    if token_bytes:
                        logprobs = await build_output_logprobs(
                            request, output, used, token_bytes, is_first_step=logprobs is None
                        )
                    cached = output.cached_tokens
                    if deltas:  # This is rare, and the test is cheaper than an empty loop.
                        for delta in deltas:
                            emit(
                                SequenceOutput(stream_id, delta, cached, None, None, reasoning_end)
                            )
                    emit(SequenceOutput(stream_id, last, cached, None, logprobs, reasoning_end))
                    if last.finish:
                        return
            raise EngineError("The engine ended the sequence without a finish reason.")
        finally:
            watchdog.remove_request(request)
            if speculation:
                self.speculation.record(request, generated, speculation)

    async def _start(
        self,
        message: GenerateRequest,
        generate: Callable[[], AsyncGenerator[EngineOutput, None]],
        report: Callable[[IsolationState], None],
    ) -> AsyncGenerator[EngineOutput, None]:
        """Return the outputs of `generate`, which runs apart from others if it may crash them."""
        transfer, sharing = message.transfer, self.engine.sharing
        if transfer and transfer.peer and sharing:
            start, dp_rank = generate, message.request.dp_rank

            def generate() -> AsyncGenerator[EngineOutput, None]:
                return sharing.pull_before(start(), dp_rank, transfer)

        if message.is_suspect:
            has_room = partial(self._has_room, message.request.dp_rank)
            return self.isolator.isolate(generate, report, has_room)
        if not self.isolator.is_open:
            await self.isolator.wait_until_open(report)
        return generate()

    async def _prefill(
        self,
        message: GenerateRequest,
        emit: Callable[[SequenceOutput], None],
        report: Callable[[IsolationState], None],
    ) -> None:
        """Compute a prompt for a decode worker. Emit its handoff, and then that it is computed."""
        engine, request, stream_id = self.engine, message.request, message.stream_id
        if engine.has_own_transport:
            request, _ = await self._prepare(message)
        emitted = message.emitted.token_ids if message.emitted else []
        request = build_prefill_request(request, emitted, engine)
        outputs = await self._start(message, partial(engine.generate, request), report)
        watchdog, cached_tokens, has_handed_off = self.watchdogs[request.dp_rank], 0, False
        watchdog.add_request(request)
        try:
            async with aclosing(outputs):
                async for output in outputs:
                    cached_tokens = output.cached_tokens
                    if output.handoff:
                        has_handed_off = True
                        emit(SequenceOutput(stream_id, Delta([]), result=output.handoff))
        finally:
            watchdog.remove_request(request)
        watchdog.has_progressed = True
        computed = SequenceOutput(stream_id, Delta([], finish="stop"), cached_tokens)
        if request.prefills_only:
            if not has_handed_off:
                raise HandoffFailed("The prefill worker's engine returned no handoff.")
            emit(computed)
            return
        assert engine.sharing
        assert message.transfer
        async with engine.sharing.hold(request.dp_rank, message.transfer) as handoff:
            emit(replace(computed, result=handoff))
            await asyncio.Future()  # The frontend aborts this once the decode worker has begun.

    async def _compute_result(
        self, message: GenerateRequest, report: Callable[[IsolationState], None]
    ) -> SequenceOutput:
        """Run a request that has one result: an embedding, scores, or an item's expansion."""
        request, engine = message.request, self.engine
        output = SequenceOutput(message.stream_id, Delta([], finish="stop"))

        async def compute() -> AsyncGenerator[EngineOutput, None]:
            if message.expands_media:
                assert engine.media_expander
                item, placeholder = request.media[0], request.token_ids
                expansion = await engine.media_expander.expand_media(item, placeholder)
                output.result = msgspec.msgpack.encode(validate_as(expansion, MediaExpansion))
            else:
                assert engine.pooler
                output.result = array("f", await engine.pooler.pool(request)).tobytes()
            yield EngineOutput([], "stop")

        outputs = await self._start(message, compute, report)
        watchdog = self.watchdogs[request.dp_rank]
        watchdog.add_request(request)
        try:
            async with aclosing(outputs):
                await anext(outputs)
        finally:
            watchdog.remove_request(request)
        watchdog.has_progressed = True
        return output

    async def _prepare(self, message: GenerateRequest) -> tuple[Request, OutputStream]:
        """Return the request for the engine, and the stream that turns its tokens into deltas."""
        request = message.request
        if request.sampling.bad_words:
            vocabulary = await self.vocabulary.load("bad_words")
            banned = await asyncio.to_thread(
                vocabulary.encode_bad_words, request.sampling.bad_words
            )
            request = replace(request, bad_words_token_ids=banned)
        if request.structured_outputs:
            request, stream = await self.structured_outputs.begin(request)
        else:
            stream = self.postprocessor.begin(request)
        if message.emitted:
            stream = ResumedOutputStream(stream, message.emitted)
        return request, stream

    def _has_room(self, dp_rank: int) -> bool:
        """Return whether the engine would start one more sequence at once."""
        load, max_running = self.engine.load()[dp_rank], self.engine.info.max_running
        return not load.waiting and (max_running is None or load.running < max_running)

    def _generate(self, request: Request, emitted: list[int]) -> AsyncGenerator[EngineOutput, None]:
        """Return the engine's outputs after `emitted`, the tokens from before a migration."""
        resumer, constraint = (
            SequenceResumer(self.engine, self.grammars),
            request.structured_outputs,
        )
        if request.thinking_token_budget is None:
            outputs = resumer.generate(request, emitted)
        else:
            outputs = ThinkingBudgetEnforcer(
                self.card, resumer, self.postprocessor, self.structured_outputs, self.vocabulary
            ).generate(request, emitted)
        # After a migration, it is the worker that computes the masks, and on a thread.
        is_in_step = not (emitted or self.engine.info.isolates_slow_grammars)
        is_custom = constraint and isinstance(constraint.content, EbnfConstraint)
        if request.grammar and is_custom and is_in_step and self.max_mask_time_s:
            return limit_mask_time(outputs, request.grammar, self.grammars, self.max_mask_time_s)
        return outputs


def _apply_stop_conditions(
    output: EngineOutput, generated: int, sampling: Sampling
) -> tuple[list[int], FinishReason | None]:
    """Cut an output at its first stop token or at `max_tokens`, and return its finish reason.

    The worker enforces these itself because engines differ. For example, SGLang lets `ignore_eos`
    disable every stop token.
    """
    length = generated
    for token_id in output.token_ids:
        length += 1
        if token_id in sampling.stop_token_ids and length > sampling.min_tokens:
            return output.token_ids[: length - generated], "stop"
        if length >= sampling.max_tokens:
            return output.token_ids[: length - generated], "length"
    return output.token_ids, output.finish
