"""The entry point of the serving layer, which every API's handlers call."""

import asyncio
import sys
import time
from array import array
from collections.abc import Callable, Sequence

from dyn_cli.config.limits import AutoscalingSettings, FaultToleranceSettings, RequestLimits
from dyn_cli.core.errors import InvalidRequest, RequestError, ServiceUnavailable
from dyn_cli.core.packed import PackedTokens
from dyn_cli.core.processing import Chat, Text
from dyn_cli.frontend.models.registry import ModelRegistry, ServedModel
from dyn_cli.frontend.serving.admission import AdmissionQueue
from dyn_cli.frontend.serving.demand import DemandMeter
from dyn_cli.frontend.serving.dispatcher import RequestDispatcher
from dyn_cli.frontend.serving.generation import Generation, GenerationObserver
from dyn_cli.frontend.serving.input_processor import build_sequences, check_token_ids
from dyn_cli.frontend.serving.limits import (
    check_chat_counts,
    check_counts,
    check_expanded_size,
)
from dyn_cli.frontend.serving.pooling import PoolingInputBuilder, PoolingRequest
from dyn_cli.frontend.serving.prompt_encoder import PromptEncoder
from dyn_cli.frontend.serving.request import GenerationRequest, RequestContext
from dyn_cli.frontend.serving.single_results import collect_results
from dyn_cli.frontend.validation import FieldNames
from dyn_cli.router.autoscaling import SAMPLE_INTERVAL_S

# Token counts use their own cache entries, so that their timing reveals nobody's prompts.
_TOKENIZE_SALT = "tokenize"


class GenerationService:
    """Generates and tokenizes for all served models.

    The service is the `ModelListener` of the `ModelManager`, and keeps a dispatcher per model.
    """

    def __init__(
        self,
        registry: ModelRegistry,
        limits: RequestLimits,
        fault_tolerance: FaultToleranceSettings,
        max_tokenize_tokens: int | None,
        autoscaling: AutoscalingSettings,
        min_split_tokens: int,
        observer: GenerationObserver,
        request_worker: Callable[[], None],
    ) -> None:
        self.autoscaling = autoscaling
        self.demand_meters: dict[ServedModel, DemandMeter] = {}
        self._request_worker = request_worker
        self.registry = registry
        self.limits = limits
        self.admission_queue = AdmissionQueue(limits.max_queue)
        self.dispatchers: dict[ServedModel, RequestDispatcher] = {}
        self.encoders: dict[ServedModel, PromptEncoder] = {}
        self._fault_tolerance = fault_tolerance
        self._max_tokenize_tokens = max_tokenize_tokens
        self._min_split_tokens = min_split_tokens
        self._observer = observer

    async def generate(self, request: GenerationRequest, context: RequestContext) -> Generation:
        """Admit, tokenize and validate a request. The caller must enter the result at once."""
        check_counts(request, self.limits)
        model = self.registry.find_for(
            "transcribe" if request.recording else "generate", request.model
        )
        dispatcher, record = self.dispatchers[model], context.record
        record.model = request.model or model.card.name
        record.operation = "chat" if isinstance(request.sources[0], Chat) else "text_completion"
        ticket = self.admission_queue.admit(request.num_sequences, context.api_key_index)
        try:
            if model.resumed:
                await model.resumed.wait()
            prompts = await build_sequences(request, self.encoders[model], context)
            check_expanded_size(prompts, self.limits)
            # A long recording is transcribed by several generations.
            record.preprocessed_at = record.preprocessed_at or time.monotonic()
            return Generation(request, context, prompts, dispatcher, ticket, self._observer)
        except BaseException as error:
            ticket.release_all()
            request.field_names.rename_param(error)
            raise

    async def pool(
        self, model: ServedModel, request: PoolingRequest, context: RequestContext
    ) -> tuple[list[Sequence[float]], int]:
        """Return the embedding or the scores of each input, and the inputs' number of tokens."""
        count, dispatcher = len(request.inputs), self.dispatchers[model]
        record = context.record
        record.model = request.model or model.card.name
        record.operation = "embeddings" if model.task == "embed" else model.task
        ticket = self.admission_queue.admit(count, context.api_key_index)
        try:
            if model.resumed:
                await model.resumed.wait()
            batch = await PoolingInputBuilder(request, model, context).build()
            record.preprocessed_at = time.monotonic()
            results = await collect_results(dispatcher, batch, context, request.pin)
        finally:
            ticket.release_all()
        num_tokens = record.prompt_tokens = sum(len(sequence.prompt_ids) for sequence in batch)
        self._observer.on_pooled(model.card.name, context, num_tokens)
        return [array("f", result) for result in results], num_tokens

    async def tokenize(
        self, model: ServedModel, source: Chat | Text, context: RequestContext, names: FieldNames
    ) -> PackedTokens:
        """Return the token ids that the engine would get for `source`."""
        if isinstance(source, Chat):
            check_chat_counts(source, self.limits, names)
        limit = self._get_tokenize_limit(model)
        try:
            prompt = await self.encoders[model].encode(source, limit, context, _TOKENIZE_SALT)
        except RequestError as error:
            names.rename_param(error)
            raise
        num_tokens = len(prompt.token_ids)
        if self._max_tokenize_tokens is not None and num_tokens > limit:
            raise InvalidRequest(
                f"The prompt has {num_tokens} tokens, and --max-tokenize-tokens is {limit}.",
                names["prompt"],
            )
        return prompt.token_ids

    async def detokenize(self, model: ServedModel, token_ids: list[int], param: str) -> str:
        """Return the text of `token_ids`, which the client sent in the field `param`."""
        limit = self._get_tokenize_limit(model)
        if len(token_ids) > limit:
            raise InvalidRequest(f"Send up to {limit} tokens at a time.", param)
        check_token_ids(token_ids, model, param)
        return await model.preprocessor.decode(token_ids)

    async def sample_demand_forever(self) -> None:
        while True:
            await asyncio.sleep(SAMPLE_INTERVAL_S)
            for meter in self.demand_meters.values():
                meter.take_sample()

    def stop_waiting(self, reason: str) -> None:
        """Fail every sequence that has to wait for a worker, now or later."""
        for dispatcher in self.dispatchers.values():
            dispatcher.stop_waiting(reason)

    def fail_all(self, reason: str) -> None:
        """Fail every sequence, whether it waits or runs."""
        self.stop_waiting(reason)
        for dispatcher in self.dispatchers.values():
            for work in dispatcher.held:
                work.fail(ServiceUnavailable(reason))
        for worker in self.registry.workers:
            worker.fail_streams(reason)

    def on_model_added(self, model: ServedModel) -> None:
        dispatcher = RequestDispatcher(
            model, self._fault_tolerance, self._min_split_tokens, self._request_worker
        )
        self.dispatchers[model] = dispatcher
        self.encoders[model] = PromptEncoder(dispatcher, self.limits)
        self.demand_meters[model] = DemandMeter(dispatcher, self.autoscaling)

    def on_model_removed(self, model: ServedModel) -> None:
        self.dispatchers[model].stop_waiting(f"{model.card.name} is no longer served.")
        del self.dispatchers[model], self.encoders[model], self.demand_meters[model]

    def on_workers_changed(self, model: ServedModel) -> None:
        self.encoders[model].forget_expansions()
        self.dispatchers[model].reschedule()

    def _get_tokenize_limit(self, model: ServedModel) -> int:
        configured = self._max_tokenize_tokens
        if configured is None:
            # More than the context, because clients ask by how much a text is too long.
            return max(2 * model.context_length, 2**16)
        return configured if configured > 0 else sys.maxsize
