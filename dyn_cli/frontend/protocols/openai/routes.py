"""The handlers of OpenAI's chat, completions and models, and of vLLM's two for tokens."""

import asyncio
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from msgspec import Struct

from dyn_cli.core.errors import InvalidRequest
from dyn_cli.core.processing import Chat, Prompt, Text
from dyn_cli.core.request import TokenId
from dyn_cli.frontend.http.context import HttpContext
from dyn_cli.frontend.http.errors import as_sent
from dyn_cli.frontend.http.sse import EVENTS, Framing
from dyn_cli.frontend.models.registry import ServedModel
from dyn_cli.frontend.protocols.common.fields import Json, convert
from dyn_cli.frontend.protocols.openai.request import ChatBody, TextBody, read_body, to_completion
from dyn_cli.frontend.protocols.openai.response import CompletionWriter
from dyn_cli.frontend.serving.limits import check_counts
from dyn_cli.frontend.serving.request import check_vocabulary
from dyn_cli.frontend.serving.service import GenerationService
from dyn_cli.processing.model_files import read_tokenizer_config


class _Detokenize(Struct):
    tokens: list[TokenId]
    model: str | None = None


class OpenAIRoutes:
    def __init__(self, answering: GenerationService) -> None:
        self._answering = answering
        self._fleet = answering.fleet
        self._screen = answering.screen
        self._settings = answering.settings

    async def models(self, exchange: HttpContext) -> None:
        data = [_entry(model, name) for model in self._fleet.servable() for name in model.names]
        paging = {"has_more": False, "first_id": data[0]["id"], "last_id": data[-1]["id"]}
        await exchange.respond({"object": "list", "data": data, **paging})

    async def model(self, exchange: HttpContext) -> None:
        model = self._fleet.find(name := exchange.path_params["name"])
        await exchange.respond(_entry(model, name or model.card.name))

    async def chat(self, exchange: HttpContext) -> None:
        await self.complete(exchange, await exchange.json(), ChatBody, EVENTS)

    async def completions(self, exchange: HttpContext) -> None:
        await self.complete(exchange, await exchange.json(), TextBody, EVENTS)

    async def complete(
        self, exchange: HttpContext, fields: Json, kind: type[ChatBody | TextBody], framing: Framing
    ) -> None:
        body = await exchange.digest(read_body, fields, kind, self._screen)
        completion, echoes = await exchange.digest(to_completion, body, fields, self._settings), []
        if isinstance(body, TextBody) and body.echo:
            check_counts(completion, exchange.limits)
            model = self._fleet.find(body.model)
            echoes = [await self._text_of(source, model) for source in body.sources()]
        writer = partial(CompletionWriter, self._settings, body, exchange.id, framing, echoes)
        with as_sent({"max_tokens": "max_completion_tokens"} if body.max_completion_tokens else {}):
            await self._answering.answer(exchange, completion, writer)

    async def tokenize(self, exchange: HttpContext) -> None:
        fields = await exchange.json()
        source: Chat | Text
        if "messages" in fields:
            source = await exchange.digest(
                read_body(fields, ChatBody, self._screen).chat, self._settings
            )
        elif isinstance(fields.get("prompt"), str):
            body = read_body(fields, TextBody, self._screen)
            source = Text(fields["prompt"], body.add_special_tokens)
        else:
            raise InvalidRequest("Send either prompt, as a string, or messages.", "prompt")
        model = self._fleet.find(fields.get("model"))
        tokens = await self._answering.tokenize(exchange, model, source)
        await exchange.respond(
            {"count": len(tokens), "max_model_len": model.context_length, "tokens": tokens}
        )

    async def detokenize(self, exchange: HttpContext) -> None:
        body = convert(await exchange.json(), _Detokenize)
        prompt = await self._decode(body.tokens, self._fleet.find(body.model), "tokens")
        await exchange.respond({"prompt": prompt})

    async def tokenizer_info(self, exchange: HttpContext) -> None:
        card = self._fleet.find(None).card
        info = await asyncio.to_thread(read_tokenizer_config, Path(card.tokenizer_dir))
        info = {"tokenizer_class": "unknown"} | info | card.special_tokens
        await exchange.respond(info | {"chat_template": card.chat_templates.get("default")})

    async def _text_of(self, source: Text | Prompt, model: ServedModel) -> str:
        if isinstance(source, Text):
            return source.text
        return await self._decode(source.token_ids, model, "prompt")

    async def _decode(self, token_ids: list[int], model: ServedModel, param: str) -> str:
        limit = self._answering.token_limit(model)
        if len(token_ids) > limit:
            raise InvalidRequest(f"Send up to {limit} tokens at a time.", param)
        check_vocabulary(token_ids, model, param)
        return await model.preprocessing.decode(token_ids)


def _entry(model: ServedModel, name: str) -> Json:
    return {
        "id": name,
        "object": "model",
        "created": model.created,
        "owned_by": "dyn",
        "max_model_len": model.context_length,
        "parent": None if name in model.card.names else model.card.name,
        # Anthropic's clients ask the same route.
        "type": "model",
        "display_name": name,
        "created_at": datetime.fromtimestamp(model.created, UTC),
        "max_input_tokens": model.context_length,
    }
