"""Serves one frontend's link: runs its sequences, and answers its other requests."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

from dyn_cli.core.errors import EngineDied, EngineError, LinkError, RequestError
from dyn_cli.core.metrics import convert_metric_families
from dyn_cli.core.routing import LoadReservation, TargetLoad
from dyn_cli.core.tasks import task_group
from dyn_cli.ipc.channel import InvalidFrame, MessageChannel
from dyn_cli.ipc.control import ModelSpec
from dyn_cli.ipc.link import (
    AbortRequest,
    CacheReset,
    EngineMetrics,
    GenerateRequest,
    IsolationState,
    LinkRejected,
    MergeOutputs,
    MetricsRequest,
    ModelFiles,
    ModelFilesRequest,
    ResetCache,
    ResetOutcome,
    SequenceOutput,
    StepOutputs,
    ToFrontend,
    ToWorker,
)
from dyn_cli.worker.outbox import Outbox
from dyn_cli.worker.runner import RequestRunner

log = logging.getLogger(__name__)

FrontendLink = MessageChannel[ToWorker, ToFrontend]

_MODEL_FILE_PATTERNS = ("*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken", "tokenizer*")
_MAX_MODEL_FILE_BYTES = 64 * 2**20


class LinkSession:
    """The worker's end of one link. Each of the link's sequences runs as a task of its own."""

    def __init__(
        self,
        link: FrontendLink,
        runner: RequestRunner,
        model: ModelSpec,
        reset_cache: Callable[[], Awaitable[ResetOutcome]],
    ) -> None:
        self._reset_cache = reset_cache
        self._link = link
        self._runner = runner
        self._model = model
        self.reserved_load = [TargetLoad() for _ in range(runner.engine.info.dp_size)]
        """The load that this frontend has put on each rank, which other frontends are told."""
        self._tasks_by_stream: dict[int, asyncio.Task[None]] = {}
        self._outbox = Outbox(link.send)

    async def serve(self) -> None:
        """Handle messages until the link closes, then abort any sequences still running."""
        try:
            async with task_group() as tasks:
                while True:
                    match await self._link.receive():
                        case GenerateRequest(stream_id) as message:
                            task = tasks.create_task(self._run_sequence(message.unpack_prompt()))
                            self._tasks_by_stream[stream_id] = task
                        case AbortRequest(stream_id) if stream_id in self._tasks_by_stream:
                            self._tasks_by_stream.pop(stream_id).cancel()
                        case MergeOutputs(max_delay_s):
                            self._outbox.max_delay_s = max_delay_s
                        case MetricsRequest():
                            tasks.create_task(self._send_metrics())
                        case ResetCache():
                            self._link.send(CacheReset(await self._reset_cache()))
                        case ModelFilesRequest():
                            self._link.send(await asyncio.to_thread(_pack_model_files, self._model))
        except InvalidFrame as error:
            self._link.send(LinkRejected(str(error)))
        except LinkError:
            pass

    async def _run_sequence(self, message: GenerateRequest) -> None:
        stream_id, request = message.stream_id, message.request
        reservation = LoadReservation(
            self.reserved_load[request.dp_rank], message.prefill_tokens, len(request.token_ids)
        )

        may_merge = False  # The first step's outputs never wait.
        meter = self._runner.prefill_meters[request.dp_rank]
        is_measured = message.prefill_tokens >= (1 if request.pooling else meter.MIN_TOKENS)
        if is_measured:
            meter.begin(time.monotonic())
        self._runner.requests_by_adapter[request.adapter] += 1

        def emit(output: SequenceOutput) -> None:
            nonlocal may_merge
            delta = output.delta
            assert delta
            # A handoff can come before its prefill, in an output that has neither.
            if reservation.prefill_tokens and (delta.token_ids or delta.finish):
                if is_measured:
                    meter.end(time.monotonic(), reservation.prefill_tokens)
                reservation.finish_prefill()
            self._outbox.add(output, may_merge and not delta.finish)
            if delta.token_ids:  # the last output of a step has them
                may_merge = message.may_merge

        def report(state: IsolationState) -> None:
            # This is sent at once, because the engine may crash before the next flush.
            self._link.send(StepOutputs([], (stream_id, state)))

        try:
            await self._runner.run(message, emit, report)
        except EngineDied:
            pass  # The engine's `run` ends this worker, and the frontend migrates the sequence.
        except RequestError as error:
            self._outbox.add(SequenceOutput.from_error(stream_id, error))
        except Exception as error:  # One bad request must not end the link's other requests.
            log.exception("Request %s failed.", request.id)
            summary = f"The worker failed with {type(error).__name__}. See the server's log."
            self._outbox.add(SequenceOutput.from_error(stream_id, EngineError(summary)))
        finally:
            if is_measured and reservation.prefill_tokens:
                meter.end(time.monotonic(), 0)
            self._runner.requests_by_adapter[request.adapter] -= 1
            reservation.release()
            self._tasks_by_stream.pop(stream_id, None)

    async def _send_metrics(self) -> None:
        engine, families = self._runner.engine, []
        try:
            families = await asyncio.to_thread(
                lambda: convert_metric_families(engine.collect_metrics())
            )
        except Exception:
            log.exception("The engine's metrics cannot be read.")
        self._link.send(EngineMetrics(families))


def _pack_model_files(model: ModelSpec) -> ModelFiles:
    """Read the model's configs and tokenizer, for a frontend on a host that has no copy of them.

    Code and weights are never sent. A file in the tokenizer's directory overrides the model's.
    """
    paths_by_name = {
        path.name: path
        for directory in (model.card.model_dir, model.card.tokenizer_dir)
        for pattern in _MODEL_FILE_PATTERNS
        for path in Path(directory).glob(pattern)
    }
    files = {
        name: path.read_bytes()
        for name, path in paths_by_name.items()
        if path.is_file() and path.suffix != ".py" and path.stat().st_size <= _MAX_MODEL_FILE_BYTES
    }
    return ModelFiles(model, files)
