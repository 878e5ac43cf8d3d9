"""Takes any dialect's request from its `Completion` to its last byte."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from dyn_cli.core.errors import DynError
from dyn_cli.core.processing import Chat, Text
from dyn_cli.core.tasks import race
from dyn_cli.frontend.completion import Completion, expand
from dyn_cli.frontend.fields import Screen
from dyn_cli.frontend.fleet import Fleet, ServedModel
from dyn_cli.frontend.generation import ChoiceDelta, Generation
from dyn_cli.frontend.http.exchange import Exchange
from dyn_cli.frontend.limits import check_counts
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
            with Generation(model, prompts, completion, places) as generation:
                try:
                    writing = _write(exchange, generation, writer(generation))
                    await race(writing, exchange.client_left())
                finally:
                    _name_the_target(exchange, generation)  # for an error's answer
                    self.metrics.observe(generation, exchange.arrived_at)


async def tokenize(exchange: Exchange, model: ServedModel, source: Chat | Text) -> list[int]:
    return (await encode_within(token_limit(model), model, source, exchange.body_bytes)).token_ids


def token_limit(model: ServedModel) -> int:
    """Clients tokenize to learn by how much a text is too long, so this is above the context."""
    return max(2 * model.context_length, 2**16)


async def _write(exchange: Exchange, generation: Generation, writer: Writer) -> None:
    # The status waits for the first output, so that an engine's refusal is still a 4xx.
    deltas = await (generation.receive() if writer.stream_type else generation.whole())
    _name_the_target(exchange, generation)
    if writer.stream_type is None:
        await exchange.respond(writer.whole(deltas))
        return
    await exchange.begin_stream(writer.stream_type, writer.failure)
    events = writer.opening() + writer.events(deltas)
    while not generation.done:
        if events:
            await exchange.write(events)
        events = writer.events(await generation.receive())
    await exchange.write(events + writer.closing(), last=True)


def _name_the_target(exchange: Exchange, generation: Generation) -> None:
    if quote := generation.quote:
        exchange.headers["x-dyn-worker"] = quote.target.worker
        exchange.headers["x-dyn-dp-rank"] = str(quote.target.dp_rank)
        exchange.headers["x-dyn-expected-cached-tokens"] = str(quote.cached_tokens)
