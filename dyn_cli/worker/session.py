"""One link's sequences: their tasks, and the frames that carry their outputs."""

import asyncio
import logging

from dyn_cli.core.errors import EngineDied, EngineError, LinkError, RequestError
from dyn_cli.core.metrics import convert_metric_families
from dyn_cli.core.routing import LoadReservation, TargetLoad
from dyn_cli.core.tasks import task_group
from dyn_cli.ipc.channel import InvalidFrame, MessageChannel
from dyn_cli.ipc.control import ModelSpec
from dyn_cli.ipc.link import (
    AbortRequest,
    EngineMetrics,
    GenerateRequest,
    LinkRejected,
    MetricsRequest,
    ModelFilesRequest,
    SequenceOutput,
    StepOutputs,
    ToFrontend,
    ToWorker,
)
from dyn_cli.worker.model_files import model_files
from dyn_cli.worker.runner import RequestRunner

log = logging.getLogger(__name__)


class LinkSession:
    def __init__(
        self, link: MessageChannel[ToWorker, ToFrontend], pipeline: RequestRunner, model: ModelSpec
    ) -> None:
        self._model = model
        self._link = link
        self._pipeline = pipeline
        self._running: dict[int, asyncio.Task[None]] = {}
        self.booked = [TargetLoad() for _ in range(pipeline.engine.info.dp_size)]
        self._unsent: list[SequenceOutput] = []
        self._loop = asyncio.get_running_loop()

    async def serve(self) -> None:
        """Returns when the link ends, having aborted whatever was still running."""
        try:
            async with task_group() as tasks:
                while True:
                    match await self._link.receive():
                        case GenerateRequest(stream) as order:
                            self._running[stream] = tasks.create_task(self._run(order))
                        case AbortRequest(stream) if stream in self._running:
                            self._running.pop(stream).cancel()
                        case MetricsRequest():
                            tasks.create_task(self._send_metrics())
                        case ModelFilesRequest():
                            self._link.send(await asyncio.to_thread(model_files, self._model))
        except InvalidFrame as error:
            self._link.send(LinkRejected(str(error)))
        except LinkError:
            pass

    async def _run(self, order: GenerateRequest) -> None:
        stream, request = order.stream, order.request
        reservation = LoadReservation(
            self.booked[request.dp_rank], order.prefill_tokens, len(request.token_ids)
        )

        def emit(output: SequenceOutput) -> None:
            if reservation.prefill_tokens:
                reservation.prefilled()
            self._emit(output)

        try:
            await self._pipeline.run(order, emit)
        except EngineDied:
            pass  # the engine's `run` ends this worker, and the frontend then moves the sequence
        except RequestError as error:
            self._emit(SequenceOutput.failed(stream, error))
        except Exception as error:  # one bad request must not take the others with it
            log.exception("Request %s failed.", request.id)
            message = f"The worker failed with {type(error).__name__}. The server's log has more."
            self._emit(SequenceOutput.failed(stream, EngineError(message)))
        finally:
            reservation.release()
            self._running.pop(stream, None)

    async def _send_metrics(self) -> None:
        collect, families = getattr(self._pipeline.engine, "metrics", None) or list, []
        try:
            families = await asyncio.to_thread(lambda: convert_metric_families(collect()))
        except Exception:
            log.exception("The engine's metrics cannot be read.")
        self._link.send(EngineMetrics(families))

    def _emit(self, output: SequenceOutput) -> None:
        # A step wakes all of its sequences at once, and the flush runs after the last of them.
        if not self._unsent:
            self._loop.call_soon(self._flush)
        self._unsent.append(output)

    def _flush(self) -> None:
        outputs, self._unsent = self._unsent, []
        self._link.send(StepOutputs(outputs))
