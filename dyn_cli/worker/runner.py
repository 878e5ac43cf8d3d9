"""Drives one sequence through the engine and the postprocessor."""

import logging
from collections import defaultdict
from collections.abc import Callable
from contextlib import aclosing
from dataclasses import dataclass, field

from dyn_cli.core.errors import EngineError
from dyn_cli.core.request import Delta, EngineOutput, FinishReason, Request, Sampling, join_deltas
from dyn_cli.ipc.link import GenerateRequest, SequenceOutput
from dyn_cli.processing.parsers.deltas import OutputStream
from dyn_cli.worker.handles import EngineHandle, PostprocessorHandle
from dyn_cli.worker.logprobs import LazyTokenBytes, build_output_logprobs
from dyn_cli.worker.migration import ResumedOutputStream, build_resumed_request
from dyn_cli.worker.speculation import SpeculationStats
from dyn_cli.worker.structured_output.manager import StructuredOutputManager
from dyn_cli.worker.watchdog import EngineWatchdog

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class RequestRunner:
    """Runs the sequences of all of a worker's links. Each sequence is one call of `run`."""

    engine: EngineHandle
    postprocessor: PostprocessorHandle
    structured_outputs: StructuredOutputManager
    token_bytes: LazyTokenBytes
    speculation: SpeculationStats
    watchdogs: defaultdict[int, EngineWatchdog] = field(
        default_factory=lambda: defaultdict(EngineWatchdog)
    )
    """The watchdog of each data-parallel rank."""
    log_outputs: bool = False
    log_deltas: bool = False

    async def run(self, message: GenerateRequest, emit: Callable[[SequenceOutput], None]) -> None:
        """Generate one sequence, and pass its outputs to `emit`. Cancel the task to abort it.

        An engine step gives several outputs if it changes between reasoning, content and tool
        calls. The last of them carries the step's token ids, logprobs and finish reason. They are
        emitted with no `await` in between, so that they travel in one frame.
        """
        request, stream = await self._prepare(message)
        # Use the original limits, because `generated` includes tokens from before a migration.
        sampling = message.request.sampling
        generated = len(message.emitted.token_ids) if message.emitted else 0
        token_bytes = None
        if sampling.logprobs is not None or sampling.prompt_logprobs is not None:
            token_bytes = await self.token_bytes.load("logprobs")
        stream_id, watchdog = message.stream_id, self.watchdogs[request.dp_rank]
        speculation, logprobs = None, None
        watchdog.add_request(request)
        try:
            async with aclosing(self.engine.generate(request)) as outputs:
                async for output in outputs:
                    watchdog.has_progressed = True
                    token_ids, finish = _apply_stop_conditions(output, generated, sampling)
                    deltas = stream.push_ordered(token_ids, finish)
                    last = deltas.pop()
                    used = len(last.token_ids)
                    generated += used
                    speculation = output.speculation or speculation
                    if token_bytes:
                        logprobs = build_output_logprobs(
                            request, output, used, token_bytes, is_first_step=logprobs is None
                        )
                    if deltas:  # This is rare, and the test is cheaper than an empty loop.
                        for delta in deltas:
                            emit(SequenceOutput(stream_id, delta, output.cached_tokens))
                    emit(SequenceOutput(stream_id, last, output.cached_tokens, None, logprobs))
                    if last.finish:
                        return
            raise EngineError("The engine ended the sequence without a finish reason.")
        finally:
            watchdog.remove_request(request)
            if speculation:
                self.speculation.record(request, generated, speculation)

    async def _prepare(self, message: GenerateRequest) -> tuple[Request, OutputStream]:
        """Return the request for the engine, and the stream that turns its tokens into deltas."""
        request = message.request
        if request.structured_outputs:
            request, stream = await self.structured_outputs.begin(
                request, request.structured_outputs
            )
        else:
            stream = self.postprocessor.begin(request)
        if message.emitted:
            request = build_resumed_request(request, message.emitted.token_ids, self.engine.info)
            stream = ResumedOutputStream(stream, message.emitted)
        if self.log_outputs:
            stream = LoggingOutputStream(stream, request.id, log_deltas=self.log_deltas)
        return request, stream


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


class LoggingOutputStream(OutputStream):
    """Logs a finished sequence's output, and optionally each delta, for `--enable-log-outputs`."""

    def __init__(self, stream: OutputStream, request_id: str, *, log_deltas: bool) -> None:
        self._stream = stream
        self._request_id = request_id
        self._log_deltas = log_deltas
        self._history: list[Delta] = []

    def push_ordered(self, token_ids: list[int], finish: FinishReason | None) -> list[Delta]:
        deltas = self._stream.push_ordered(token_ids, finish)
        self._history += deltas
        for delta in deltas:
            if self._log_deltas and (delta.content or delta.reasoning or delta.tool_calls):
                log.info("output delta: request=%s %s", self._request_id, _format_delta(delta))
            if delta.finish:
                output = _format_delta(join_deltas(self._history))
                log.info(
                    "output: request=%s finish_reason=%s %s", self._request_id, delta.finish, output
                )
        return deltas


def _format_delta(delta: Delta) -> str:
    fields = [f"content={delta.content!r}"]
    if delta.reasoning:
        fields.append(f"reasoning={delta.reasoning!r}")
    if delta.tool_calls:
        fields.append(f"tool_calls={[(call.name, call.arguments) for call in delta.tool_calls]!r}")
    return " ".join(fields)
