"""The handlers of the OpenAI routes, and of vLLM's two for tokens."""

from typing import Any

from msgspec import Struct

from dyn_cli.core.errors import InvalidRequest
from dyn_cli.core.processing import Chat, Text
from dyn_cli.core.request import TokenId
from dyn_cli.core.tasks import race
from dyn_cli.frontend.completion import check_vocabulary, expand
from dyn_cli.frontend.fields import convert
from dyn_cli.frontend.fleet import Fleet, ServedModel
from dyn_cli.frontend.generation import Generation
from dyn_cli.frontend.http.exchange import Exchange
from dyn_cli.frontend.metrics import Metrics
from dyn_cli.frontend.openai.requests import ChatBody, TextBody, read_body, to_completion
from dyn_cli.frontend.openai.responses import Writer
from dyn_cli.frontend.prompt_size import encode_within


class _Detokenize(Struct):
    tokens: list[TokenId]
    model: str | None = None


class OpenAIRoutes:
    def __init__(self, fleet: Fleet, metrics: Metrics) -> None:
        self._fleet = fleet
        self._metrics = metrics

    async def models(self, exchange: Exchange) -> None:
        data = [_entry(model, name) for model in self._fleet.servable() for name in model.names]
        await exchange.respond({"object": "list", "data": data})

    async def model(self, exchange: Exchange) -> None:
        model = self._fleet.find(name := exchange.path_params["name"])
        await exchange.respond(_entry(model, name or model.card.name))

    async def chat(self, exchange: Exchange) -> None:
        await self._complete(exchange, ChatBody)

    async def completions(self, exchange: Exchange) -> None:
        await self._complete(exchange, TextBody)

    async def tokenize(self, exchange: Exchange) -> None:
        fields = await exchange.json()
        source: Chat | Text
        if "messages" in fields:
            source = read_body(fields, ChatBody).chat()
        elif isinstance(fields.get("prompt"), str):
            source = Text(fields["prompt"], read_body(fields, TextBody).add_special_tokens)
        else:
            raise InvalidRequest("Send either prompt, as a string, or messages.", "prompt")
        model = self._fleet.find(fields.get("model"))
        tokens = (await encode_within(_limit(model), model, source, exchange.body_bytes)).token_ids
        await exchange.respond(
            {"count": len(tokens), "max_model_len": model.context_length, "tokens": tokens}
        )

    async def detokenize(self, exchange: Exchange) -> None:
        body = convert(await exchange.json(), _Detokenize)
        model = self._fleet.find(body.model)
        if len(body.tokens) > _limit(model):
            raise InvalidRequest(f"Send up to {_limit(model)} tokens at a time.", "tokens")
        check_vocabulary(body.tokens, model, "tokens")
        await exchange.respond({"prompt": await model.preprocessing.decode(body.tokens)})

    async def _complete(self, exchange: Exchange, kind: type[ChatBody] | type[TextBody]) -> None:
        fields = await exchange.json()
        body = read_body(fields, kind)
        completion = to_completion(body, fields)
        model = self._fleet.find(completion.model)
        prompts = await expand(completion, model, exchange.id, exchange.body_bytes)
        with Generation(model, prompts, completion) as generation:
            quote = generation.quote
            exchange.headers["x-dyn-worker"] = quote.target.worker
            exchange.headers["x-dyn-dp-rank"] = str(quote.target.dp_rank)
            exchange.headers["x-dyn-expected-cached-tokens"] = str(quote.cached_tokens)
            writer = Writer(body, exchange.id, generation)
            answer = _stream if body.stream else _respond
            try:
                await race(answer(exchange, generation, writer), exchange.client_left())
            finally:
                self._metrics.observe(generation, exchange.arrived_at)


async def _stream(exchange: Exchange, generation: Generation, writer: Writer) -> None:
    # The status waits for the first output, so that an engine's refusal is still a 4xx.
    deltas = await generation.receive()
    await exchange.begin_events()
    events = writer.opening_events() + writer.events(deltas)
    while not generation.done:
        if events:
            await exchange.write(events)
        events = writer.events(await generation.receive())
    await exchange.write(events + writer.closing_events(), last=True)


async def _respond(exchange: Exchange, generation: Generation, writer: Writer) -> None:
    deltas = []
    while not generation.done:
        deltas += await generation.receive()
    await exchange.respond(writer.whole(deltas))


def _limit(model: ServedModel) -> int:
    """Clients tokenize to learn by how much a text is too long, so this is above the context."""
    return max(2 * model.context_length, 2**16)


def _entry(model: ServedModel, name: str) -> dict[str, Any]:
    return {
        "id": name,
        "object": "model",
        "created": model.created,
        "owned_by": "dyn",
        "max_model_len": model.context_length,
        "parent": None if name in model.card.names else model.card.name,
    }
