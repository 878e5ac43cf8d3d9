"""Takes any dialect's request from its `GenerationRequest` to its last byte."""

import asyncio
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from dyn_cli.config.http import ApiSettings
from dyn_cli.core.errors import DynError, InvalidRequest
from dyn_cli.core.processing import Chat, Text
from dyn_cli.core.tasks import wait_first
from dyn_cli.frontend.http.context import HttpContext
from dyn_cli.frontend.models.registry import ModelRegistry, ServedModel
from dyn_cli.frontend.monitoring.metrics import RequestMetrics
from dyn_cli.frontend.protocols.common.fields import FieldValidator
from dyn_cli.frontend.serving.generation import ChoiceDelta, Generation
from dyn_cli.frontend.serving.limits import check_copies, check_counts, check_source
from dyn_cli.frontend.serving.prompt_size import encode_within
from dyn_cli.frontend.serving.request import GenerationRequest, build_sequences

_KEEP_ALIVE = b": keep-alive\n\n"


class ResponseWriter(Protocol):
    """One answer in one dialect: either `whole`, or the three parts of a stream."""

    @property
    def stream_type(self) -> str | None:
        """The content type, if the answer is streamed."""

    def whole(self, deltas: Sequence[ChoiceDelta]) -> object: ...

    def opening(self) -> bytes: ...

    def events(self, deltas: Sequence[ChoiceDelta]) -> bytes: ...

    def closing(self) -> bytes: ...

    def failure(self, error: DynError) -> bytes:
        """In place of the closing."""


@dataclass(frozen=True, slots=True)
class GenerationService:
    fleet: ModelRegistry
    metrics: RequestMetrics
    screen: FieldValidator
    settings: ApiSettings

    async def answer(
        self,
        exchange: HttpContext,
        completion: GenerationRequest,
        writer: Callable[[Generation], ResponseWriter],
    ) -> None:
        check_counts(completion, exchange.limits)
        model = self.fleet.find(completion.model)
        with self.fleet.queue.places(completion.answers) as places:
            prompts = await build_sequences(completion, model, exchange.id, exchange.body_bytes)
            check_copies(prompts, exchange.limits)
            with Generation(model, prompts, completion, places) as generation:
                try:
                    exchange.when_client_leaves(generation.fail)
                    keep_alive_s = self.settings.sse_keep_alive_interval
                    await _write(exchange, generation, writer(generation), keep_alive_s)
                finally:
                    _name_the_target(exchange, generation)  # for an error's answer
                    self.metrics.observe(generation, exchange.arrived_at)

    async def tokenize(
        self, exchange: HttpContext, model: ServedModel, source: Chat | Text
    ) -> list[int]:
        check_source(source, exchange.limits)
        limit = self.token_limit(model)
        salt = "tokenize"  # so that the client learns nothing of others' prompts
        token_ids = (await encode_within(limit, model, source, exchange.body_bytes, salt)).token_ids
        if self.settings.max_tokenize_tokens is not None and len(token_ids) > limit:
            raise InvalidRequest(
                f"The prompt has {len(token_ids)} tokens, and --max-tokenize-tokens is {limit}.",
                "prompt",
            )
        return token_ids

    def token_limit(self, model: ServedModel) -> int:
        """The default exceeds the context, since clients ask by how much a text is too long."""
        chosen = self.settings.max_tokenize_tokens
        if chosen is None:
            return max(2 * model.context_length, 2**16)
        return chosen if chosen > 0 else sys.maxsize


async def _write(
    exchange: HttpContext, generation: Generation, writer: ResponseWriter, keep_alive_s: float
) -> None:
    if (content_type := writer.stream_type) is None:
        deltas = await generation.whole()
        _name_the_target(exchange, generation)
        await exchange.respond(writer.whole(deltas))
        return

    def begin() -> bytes:
        # The status waits for the first output, so that an engine's refusal is still a 4xx.
        _name_the_target(exchange, generation)
        exchange.begin_stream(content_type, writer.failure)
        return writer.opening()

    def pass_on(deltas: Sequence[ChoiceDelta]) -> None:
        if exchange.status is None:
            exchange.write_now(begin() + writer.events(deltas))
        elif events := writer.events(deltas):
            exchange.write_now(events)

    async def keep_alive() -> None:
        while True:
            idle_since = exchange.writes
            await asyncio.sleep(keep_alive_s)
            if exchange.writes == idle_since:
                exchange.write_now((begin() if exchange.status is None else b"") + _KEEP_ALIVE)

    if keep_alive_s and content_type.startswith("text/event-stream"):
        await wait_first(generation.stream(pass_on), keep_alive())
    last = await generation.stream(pass_on)
    opening = begin() if exchange.status is None else b""
    await exchange.finish(opening + writer.events(last) + writer.closing())


def _name_the_target(exchange: HttpContext, generation: Generation) -> None:
    if quote := generation.quote:
        exchange.headers["x-dyn-worker"] = quote.target.worker
        exchange.headers["x-dyn-dp-rank"] = str(quote.target.dp_rank)
        exchange.headers["x-dyn-expected-cached-tokens"] = str(quote.cached_tokens)
