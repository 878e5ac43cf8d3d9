"""Takes any dialect's request from its `Completion` to its last byte."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from dyn_cli.core.errors import DynError
from dyn_cli.core.processing import Chat, Text
from dyn_cli.frontend.completion import Completion, expand
from dyn_cli.frontend.fields import Screen
from dyn_cli.frontend.fleet import Fleet, ServedModel
from dyn_cli.frontend.generation import ChoiceDelta, Generation
from dyn_cli.frontend.http.exchange import Exchange
from dyn_cli.frontend.limits import check_copies, check_counts, check_source
from dyn_cli.frontend.metrics import Metrics
from dyn_cli.frontend.prompt_size import encode_within


class Writer(Protocol):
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
class Answering:
    fleet: Fleet
    metrics: Metrics
    screen: Screen

    async def answer(
        self, exchange: Exchange, completion: Completion, writer: Callable[[Generation], Writer]
    ) -> None:
        check_counts(completion, exchange.limits)
        model = self.fleet.find(completion.model)
        with self.fleet.queue.places(completion.answers) as places:
            prompts = await expand(completion, model, exchange.id, exchange.body_bytes)
            check_copies(prompts, exchange.limits)
            with Generation(model, prompts, completion, places) as generation:
                try:
                    exchange.when_client_leaves(generation.fail)
                    await _write(exchange, generation, writer(generation))
                finally:
                    _name_the_target(exchange, generation)  # for an error's answer
                    self.metrics.observe(generation, exchange.arrived_at)


async def tokenize(exchange: Exchange, model: ServedModel, source: Chat | Text) -> list[int]:
    check_source(source, exchange.limits)
    size, own_salt = exchange.body_bytes, "tokenize"  # so that it learns nothing of others' prompts
    return (await encode_within(token_limit(model), model, source, size, own_salt)).token_ids


def token_limit(model: ServedModel) -> int:
    """Clients tokenize to learn by how much a text is too long, so this is above the context."""
    return max(2 * model.context_length, 2**16)


async def _write(exchange: Exchange, generation: Generation, writer: Writer) -> None:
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

    last = await generation.stream(pass_on)
    opening = begin() if exchange.status is None else b""
    await exchange.finish(opening + writer.events(last) + writer.closing())


def _name_the_target(exchange: Exchange, generation: Generation) -> None:
    if quote := generation.quote:
        exchange.headers["x-dyn-worker"] = quote.target.worker
        exchange.headers["x-dyn-dp-rank"] = str(quote.target.dp_rank)
        exchange.headers["x-dyn-expected-cached-tokens"] = str(quote.cached_tokens)
